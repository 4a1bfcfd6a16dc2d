// Package servers runs private databases and brokers for tests, benchmarks and
// drills. Each listens on a free loopback port, keeps its data in a temporary
// directory and dies with the process that started it. It needs Linux.
//
// The programs are Debian's, unless SERVERS_POSTGRES_BIN, SERVERS_REDIS_BIN
// (Redis or Valkey) or SERVERS_MYSQL_BIN (Oracle's MySQL, in place of MariaDB)
// names the bin directory of another build.
package servers

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"time"
)

// patience bounds a start or a clean stop. It leaves room for crash recovery
// on a loaded machine.
const patience = 90 * time.Second

// A Server is one server process, its ports and its data. Its methods are not
// safe for concurrent use.
type Server struct {
	Addr string // host:port
	URL  string // in the form the usual Go client takes

	// Set by the constructor.
	argv, env []string
	user      *syscall.Credential // nil for the current user
	quit      syscall.Signal      // asks for a clean shutdown
	ready     func() error

	dir  string
	port string
	held []io.Closer // released by Close, after the process ends
	proc *process    // nil while stopped
}

// launch gives a server its directory and port, has setup describe the rest,
// and starts it.
func launch(name string, setup func(*Server) error) (_ *Server, err error) {
	s := &Server{quit: syscall.SIGTERM}
	defer func() {
		if err != nil {
			err = errors.Join(err, s.Close())
		}
	}()
	if s.dir, err = os.MkdirTemp("", "servers-"+name+"-"); err != nil {
		return nil, fmt.Errorf("servers: %w", err)
	}
	if s.port, err = s.reservePort(); err != nil {
		return nil, err
	}
	s.Addr = net.JoinHostPort(loopback, s.port)
	if err = setup(s); err != nil {
		return nil, err
	}
	if err = s.Start(); err != nil {
		return nil, err
	}
	return s, nil
}

// Start runs a stopped or killed server again, on the same port and data, and
// returns once it accepts work.
func (s *Server) Start() (err error) {
	if s.proc != nil {
		return fmt.Errorf("servers: %s is already started", s.Addr)
	}
	if s.proc, err = s.spawn(s.argv...); err != nil {
		return err
	}
	if err := s.await(s.ready); err != nil {
		return errors.Join(err, s.Kill())
	}
	return nil
}

// Stop shuts the server down cleanly. One that takes too long is killed, and
// that is an error.
func (s *Server) Stop() error {
	if s.proc == nil {
		return nil
	}
	// Helpers can outlive even a clean exit, and are untraceable after it.
	helpers := descendants(s.proc.Pid)
	_ = s.proc.Signal(s.quit) // fails only if it has already exited
	select {
	case <-s.proc.done:
		s.proc = nil
		return awaitExit(helpers)
	case <-time.After(patience):
		return errors.Join(s.failure(s.argv[0], errors.New("did not stop")), s.Kill())
	}
}

// Kill crashes the server: it and all its children get SIGKILL.
func (s *Server) Kill() error {
	p := s.proc
	if p == nil {
		return nil
	}
	s.proc = nil
	return p.killTree()
}

// Close stops the server and removes its data.
func (s *Server) Close() error {
	err := s.Stop()
	for _, c := range s.held {
		err = errors.Join(err, c.Close())
	}
	s.held = nil
	return errors.Join(err, os.RemoveAll(s.dir))
}

// Via returns the server's URL with the address of p in place of its own.
func (s *Server) Via(p *Proxy) string { return strings.Replace(s.URL, s.Addr, p.Addr, 1) }

func (s *Server) path(name string) string { return filepath.Join(s.dir, name) }

// write makes a file in the server's directory, owned by the server's user.
func (s *Server) write(name, text string) error {
	err := os.WriteFile(s.path(name), []byte(text), 0o600)
	if err == nil && s.user != nil {
		err = os.Chown(s.path(name), int(s.user.Uid), int(s.user.Gid))
	}
	return err
}

func (s *Server) await(ready func() error) error {
	deadline := time.Now().Add(patience)
	for {
		err := ready()
		if err == nil {
			return nil
		}
		if time.Now().After(deadline) {
			return s.failure(s.argv[0], fmt.Errorf("not ready: %w", err))
		}
		select {
		case <-s.proc.done:
			return s.failure(s.argv[0], fmt.Errorf("ended at start-up: %v", s.proc.state))
		case <-time.After(10 * time.Millisecond):
		}
	}
}

// failure adds the end of the log to err, since Close is about to delete it.
func (s *Server) failure(program string, err error) error {
	log, _ := os.ReadFile(s.path("log"))
	return fmt.Errorf("servers: %s: %w; its log ends:\n%s", filepath.Base(program), err, log[max(0, len(log)-4096):])
}

// expect sends request on a new connection and reads until the reply contains
// want. An open port alone proves little: servers listen while they recover.
func (s *Server) expect(request, want string) error {
	conn, err := net.DialTimeout("tcp", s.Addr, time.Second)
	if err != nil {
		return err
	}
	defer conn.Close()
	_ = conn.SetDeadline(time.Now().Add(5 * time.Second))
	if _, err := io.WriteString(conn, request); err != nil {
		return err
	}
	var reply strings.Builder
	for r := bufio.NewReader(conn); !strings.HasSuffix(reply.String(), want); {
		b, err := r.ReadByte()
		if err != nil {
			return fmt.Errorf("reply %q lacks %q: %w", reply.String(), want, err)
		}
		reply.WriteByte(b)
	}
	return nil
}
