package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"syscall"
	"time"

	"github.com/idempotency/idempotency/integration/internal/servers"
)

// A fleet is the worker processes of one trial.
type fleet struct {
	lab
	strategy, site string

	working [workers]*worker
	all     []*worker
}

type worker struct {
	*exec.Cmd
	network []*servers.Proxy // its own way to each server
	doomed  bool             // it cannot stop cleanly
}

// hire runs this program again as worker i, and returns once that is consuming.
func (f *fleet) hire(ctx context.Context, i int) error {
	self, err := os.Executable()
	if err != nil {
		return err
	}
	w := &worker{Cmd: exec.CommandContext(ctx, self, f.site)}
	f.working[i], f.all = w, append(f.all, w)
	for _, server := range []*servers.Server{f.broker, f.database} {
		proxy, err := servers.NewProxy(server.Addr)
		if err != nil {
			return err
		}
		w.network, w.Args = append(w.network, proxy), append(w.Args, server.Via(proxy))
	}
	w.Env, w.Stderr = append(os.Environ(), workerEnv+"="+f.strategy), os.Stderr
	w.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL} // even frozen, it ends when the drill does
	ready, err := w.StdoutPipe()
	if err != nil {
		return err
	}
	if err := w.Start(); err != nil {
		return err
	}
	if _, err := ready.Read(make([]byte, 1)); err != nil {
		return fmt.Errorf("a worker did not start: %w", errors.Join(err, w.Wait()))
	}
	return nil
}

// strike deals a blow, and replaces its victim.
func (f *fleet) strike(ctx context.Context, b blow) (err error) {
	w := f.working[b.worker]
	switch b.fault {
	case kill:
		w.doomed, err = true, w.Process.Kill()
	case terminate:
		err = w.Process.Signal(syscall.SIGTERM)
	case freeze:
		err = w.Process.Signal(syscall.SIGSTOP)
		time.AfterFunc(frozenFor, func() {
			// These fail only if the trial has given up, and killed it.
			_ = w.Process.Signal(syscall.SIGTERM)
			_ = w.Process.Signal(syscall.SIGCONT)
		})
	case darken:
		w.doomed = true
		for _, proxy := range w.network {
			proxy.Vanish(true)
		}
	}
	return errors.Join(err, f.hire(ctx, b.worker))
}

// stop returns once every worker that can still reach the servers has finished its
// orders and left.
func (f *fleet) stop() error {
	for _, w := range f.working {
		if err := w.Process.Signal(syscall.SIGTERM); err != nil {
			return err
		}
	}
	for _, w := range f.all {
		if w.doomed {
			continue
		}
		if err := w.Wait(); err != nil {
			return fmt.Errorf("a worker did not stop cleanly: %w", err)
		}
	}
	return nil
}

// close kills and reaps the workers that are left.
func (f *fleet) close() {
	for _, w := range f.all {
		if w.Process != nil && w.ProcessState == nil {
			_ = w.Process.Kill()
			_ = w.Wait()
		}
		for _, proxy := range w.network {
			proxy.Close()
		}
	}
}
