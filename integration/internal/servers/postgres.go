package servers

import (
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
		postgres, err := find("postgres", "postgresql")
		if err != nil {
			return err
		}
		initdb, err := find("initdb", "postgresql")
		if err != nil {
			return err
		}
		if err := s.leaveRoot(); err != nil {
			return fmt.Errorf("servers: PostgreSQL will not run as root: %w", err)
		}
		s.URL = "postgres://postgres@" + s.Addr + "/postgres?sslmode=disable"
		s.argv = []string{postgres, "-D", "data", "-h", loopback, "-p", s.port, "-k", "", "-N", "300",
			"-c", "dynamic_shared_memory_type=mmap"} // a crash would leave the default kind in /dev/shm
		for _, setting := range settings {
			s.argv = append(s.argv, "-c", setting)
		}
		s.quit = syscall.SIGINT // SIGTERM waits for clients to leave
		s.ready = func() error {
			const startup, terminate = "\x00\x00\x00\x17\x00\x03\x00\x00user\x00postgres\x00\x00", "X\x00\x00\x00\x04"
			const readyForQuery = "Z\x00\x00\x00\x05I"
			return s.expect(startup+terminate, readyForQuery)
		}
		return s.run(initdb, "-D", "data", "-U", "postgres", "-A", "trust", "-E", "UTF8", "--no-locale", "--no-sync")
	})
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
