package servers

import (
	"errors"
	"os"
	"strconv"
	"strings"
)

// Standby starts a read-only copy of the PostgreSQL s that streams from it, as
// in For(t, s.Standby). Settings are as for [Postgres], and not inherited. It
// lags, unless s has the setting "synchronous_standby_names=*".
func (s *Server) Standby(settings ...string) (*Server, error) {
	return launch("standby", func(standby *Server) error {
		if err := standby.setUpPostgres(settings); err != nil {
			return err
		}
		return standby.runPostgresTool("pg_basebackup", "-D", "data", "-h", loopback, "-p", s.port, "-U", "postgres",
			"--write-recovery-conf", "--checkpoint=fast", "-X", "stream")
	})
}

// Promote makes a running standby a primary, and returns once it takes writes.
// Its connections stay open.
func (s *Server) Promote() error {
	if err := s.runPostgresTool("pg_ctl", "promote", "-D", "data"); err != nil {
		return err
	}
	return s.await(func() error { return s.postgresHolds("NOT pg_is_in_recovery()") })
}

// Demote restarts a PostgreSQL, running or not, as a standby that follows
// nobody: it serves the data that it had and refuses writes, until Promote.
func (s *Server) Demote() error {
	if err := s.Stop(); err != nil {
		return err
	}
	name, text := "data/standby.signal", ""
	if s.postgresBefore(12) {
		name, text = "data/recovery.conf", "standby_mode = on\n"
	}
	// pg_basebackup leaves the address of a former primary in the second file.
	if err := errors.Join(s.write(name, text), s.write("data/postgresql.auto.conf", "")); err != nil {
		return err
	}
	return s.Start()
}

// allowStandbys sets what has been the default since PostgreSQL 10.
func (s *Server) allowStandbys() error {
	if !s.postgresBefore(10) {
		return nil
	}
	return errors.Join(
		s.write("data/postgresql.conf", "wal_level = hot_standby\nhot_standby = on\nmax_wal_senders = 10\n"),
		s.write("data/pg_hba.conf", "host all,replication all "+loopback+"/32 trust\n"))
}

func (s *Server) postgresBefore(major float64) bool {
	text, _ := os.ReadFile(s.path("data/PG_VERSION"))
	version, err := strconv.ParseFloat(strings.TrimSpace(string(text)), 64)
	return err == nil && version < major
}
