package servers

import (
	"fmt"
	"strings"
)

// PgBouncer starts a PgBouncer in transaction mode before the PostgreSQL s, as
// in For(t, s.PgBouncer). Each setting is "name=value", such as
// "default_pool_size=2". URL suits pgx and lib/pq.
func (s *Server) PgBouncer(settings ...string) (*Server, error) {
	return launch("pgbouncer", func(pooler *Server) error {
		program, err := find("pgbouncer", "pgbouncer")
		if err != nil {
			return err
		}
		if err := pooler.speakPostgres(); err != nil {
			return err
		}
		pooler.argv = []string{program, "pgbouncer.ini"}
		const readyForQuery = "Z\x00\x00\x00\x05I"
		pooler.ready = func() error { return pooler.expect(postgresStartup, readyForQuery) }
		return pooler.write("pgbouncer.ini", fmt.Sprintf(`[databases]
* = host=%[1]s port=%[2]s user=postgres
[pgbouncer]
listen_addr = %[1]s
listen_port = %[3]s
unix_socket_dir =
auth_type = any
pool_mode = transaction
max_client_conn = 1000
; lib/pq sends this one.
ignore_startup_parameters = extra_float_digits
%[4]s
`, loopback, s.port, pooler.port, strings.Join(settings, "\n")))
	})
}
