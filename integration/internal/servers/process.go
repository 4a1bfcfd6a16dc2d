package servers

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"strconv"
	"syscall"
	"time"
)

type process struct {
	*os.Process
	done  chan struct{}
	state *os.ProcessState // set before done closes
}

// spawn starts argv with the server's directory, user, environment and log.
func (s *Server) spawn(argv ...string) (*process, error) {
	log, err := os.OpenFile(s.path("log"), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		return nil, fmt.Errorf("servers: %w", err)
	}
	defer log.Close()
	cmd := exec.Command(argv[0], argv[1:]...)
	cmd.Dir, cmd.Stdout, cmd.Stderr = s.dir, log, log
	// Nothing else is inherited: PGPORT and the like would describe another server.
	cmd.Env = append([]string{"PATH=" + os.Getenv("PATH"), "HOME=" + s.dir, "LANG=C.UTF-8"}, s.env...)
	cmd.SysProcAttr = &syscall.SysProcAttr{Credential: s.user, Pdeathsig: syscall.SIGKILL}

	p := &process{done: make(chan struct{})}
	started := make(chan error)
	go func() {
		// Pdeathsig fires when the forking thread ends, not the process, so
		// that thread is kept for as long as the child lives.
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		err := cmd.Start()
		p.Process = cmd.Process
		started <- err
		_ = cmd.Wait() // the state says the same
		p.state = cmd.ProcessState
		close(p.done)
	}()
	if err := <-started; err != nil {
		return nil, fmt.Errorf("servers: %w", err)
	}
	return p, nil
}

// run runs a set-up program to its end.
func (s *Server) run(argv ...string) error {
	p, err := s.spawn(argv...)
	if err != nil {
		return err
	}
	select {
	case <-p.done:
	case <-time.After(patience):
		err = p.killTree()
	}
	if !p.state.Success() {
		return errors.Join(s.failure(argv[0], errors.New(p.state.String())), err)
	}
	return nil
}

// killTree follows parentage, because PostgreSQL's and Erlang's children leave
// the process group.
func (p *process) killTree() error {
	var children []int
	if p.Signal(syscall.SIGSTOP) == nil { // so that it forks no more
		children = descendants(p.Pid)
	}
	for _, pid := range children {
		_ = syscall.Kill(pid, syscall.SIGKILL)
	}
	_ = p.Kill()
	<-p.done
	return awaitExit(children)
}

func awaitExit(pids []int) error {
	for deadline := time.Now().Add(patience); ; time.Sleep(time.Millisecond) {
		pids = slices.DeleteFunc(pids, func(pid int) bool { return parent(pid) == 0 })
		if len(pids) == 0 {
			return nil
		}
		if time.Now().After(deadline) {
			return fmt.Errorf("servers: processes %v outlive their server", pids)
		}
	}
}

func descendants(root int) []int {
	children := map[int][]int{}
	entries, _ := os.ReadDir("/proc")
	for _, e := range entries {
		if pid, err := strconv.Atoi(e.Name()); err == nil {
			ppid := parent(pid)
			children[ppid] = append(children[ppid], pid)
		}
	}
	found := children[root]
	for i := 0; i < len(found); i++ {
		found = append(found, children[found[i]]...)
	}
	return found
}

// parent returns 0 for a process that has ended, reaped or not.
func parent(pid int) (ppid int) {
	stat, _ := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
	var state string
	// The name before these fields may itself hold spaces and brackets.
	if _, err := fmt.Sscan(string(stat[bytes.LastIndexByte(stat, ')')+1:]), &state, &ppid); err != nil || state == "Z" {
		return 0
	}
	return ppid
}
