package servers

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"os/user"
	"strconv"
	"syscall"
)

// Postgres starts a PostgreSQL with default durability and room for 300
// connections. Each setting is "name=value". URL suits pgx and lib/pq.
func Postgres(settings ...string) (*Server, error) {
	return launch("postgres", func(s *Server) error {
		if err := s.setUpPostgres(settings); err != nil {
			return err
		}
		const noSync = "-N" // its long name differs between versions
		if err := s.runPostgresTool("initdb", "-D", "data", "-U", "postgres", "-A", "trust", "-E", "UTF8", "--no-locale", noSync); err != nil {
			return err
		}
		return s.allowStandbys()
	})
}

func (s *Server) setUpPostgres(settings []string) error {
	postgres, err := choose(postgresBin, "postgresql", "postgres")
	if err != nil {
		return err
	}
	s.argv = []string{postgres, "-D", "data", "-h", loopback, "-p", s.port, "-k", "", "-N", "300",
		"-c", "dynamic_shared_memory_type=mmap"} // a crash would leave the default kind in /dev/shm
	for _, setting := range settings {
		s.argv = append(s.argv, "-c", setting)
	}
	s.quit = syscall.SIGINT // SIGTERM waits for clients to leave
	s.ready = func() error { return s.postgresHolds("true") }
	return s.speakPostgres()
}

// speakPostgres sets up what PostgreSQL and PgBouncer have in common.
func (s *Server) speakPostgres() error {
	s.URL = "postgres://postgres@" + s.Addr + "/postgres?sslmode=disable"
	if err := s.leaveRoot(); err != nil {
		return fmt.Errorf("servers: PostgreSQL and PgBouncer will not run as root: %w", err)
	}
	return nil
}

func postgresMessage(kind, body string) string {
	return string(binary.BigEndian.AppendUint32([]byte(kind), uint32(4+len(body)))) + body
}

var postgresStartup = postgresMessage("", "\x00\x03\x00\x00user\x00postgres\x00\x00")

// postgresHolds returns nil if the server finds a SQL condition true. It ends
// the session, so that a wrong reply fails at once, not at the deadline.
func (s *Server) postgresHolds(condition string) error {
	return s.expect(postgresStartup+postgresMessage("Q", "SELECT 1 WHERE "+condition+"\x00")+postgresMessage("X", ""), "SELECT 1\x00")
}

func (s *Server) runPostgresTool(name string, args ...string) error {
	program, err := choose(postgresBin, "postgresql", name)
	if err != nil {
		return err
	}
	return s.run(append([]string{program}, args...)...)
}

// leaveRoot hands the server and its directory to nobody if the caller is root.
func (s *Server) leaveRoot() error {
	if os.Geteuid() != 0 {
		return nil
	}
	nobody, err := user.Lookup("nobody")
	if err != nil {
		return err
	}
	uid, uidErr := strconv.Atoi(nobody.Uid)
	gid, gidErr := strconv.Atoi(nobody.Gid)
	if err := errors.Join(uidErr, gidErr); err != nil {
		return err
	}
	s.user = &syscall.Credential{Uid: uint32(uid), Gid: uint32(gid)}
	return os.Chown(s.dir, uid, gid)
}
