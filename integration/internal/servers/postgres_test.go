package servers

import (
	"database/sql"
	"strings"
	"testing"

	_ "github.com/lib/pq"
)

func open(t *testing.T, driver, url string) *sql.DB {
	db, err := sql.Open(driver, url)
	must(t, err)
	t.Cleanup(func() { db.Close() })
	return db
}

func TestPgBouncerSharesAServerConnection(t *testing.T) {
	t.Parallel()
	pooler := For(t, For(t, Postgres).PgBouncer, "default_pool_size=1")
	var pids [2]int
	for i, db := range []*sql.DB{open(t, "pgx", pooler.URL+"&default_query_exec_mode=exec"), open(t, "postgres", pooler.URL)} {
		must(t, db.QueryRow("SELECT pg_backend_pid()").Scan(&pids[i]))
	}
	if pids[0] != pids[1] {
		t.Errorf("two open clients were served by the processes %v", pids)
	}
	must(t, pooler.Kill())
	must(t, pooler.Start())
}

func TestStandbyAndPrimaryChangePlaces(t *testing.T) {
	t.Parallel()
	wantReadOnly := func(s *Server) {
		t.Helper()
		if _, err := open(t, "pgx", s.URL).Exec("CREATE TABLE refused (n int)"); err == nil || !strings.Contains(err.Error(), "read-only") {
			t.Fatalf("a write got the error %v", err)
		}
	}
	add := addSQL("pgx")
	primary := For(t, Postgres, "synchronous_standby_names=*")
	standby := For(t, primary.Standby)
	add(t, primary.URL)
	wantReadOnly(standby)

	must(t, primary.Kill())
	must(t, standby.Promote())
	if n := add(t, standby.URL); n != 2 {
		t.Errorf("%d items after the failover, want 2", n)
	}
	must(t, primary.Demote())
	wantReadOnly(primary)
}
