package integration

import (
	"database/sql"
	"strings"
	"testing"

	"github.com/idempotency/idempotency/integration/internal/servers"
	"github.com/idempotency/idempotency/sqlstore"
)

// A pair is a primary and its successor, and an address that leads to the primary.
type pair struct {
	address, successor string
	demote             func() // leaves the primary read-only, and still at the address
	promote            func() // moves the address, as in DNS; open connections stay where they are
}

func postgresPair(t *testing.T, b backend, pooled bool) pair {
	primary := servers.For(t, servers.Postgres)
	standby, proxy := servers.For(t, primary.Standby), servers.ProxyFor(t, primary.Addr)
	address := primary.Via(proxy)
	if pooled {
		pooler := servers.For(t, primary.PgBouncer, "[databases]", "postgres = user=postgres host="+strings.Replace(proxy.Addr, ":", " port=", 1))
		if address = pooler.URL; b.name == "pgx" {
			address = withParams(address, "default_query_exec_mode=exec")
		}
	}
	return pair{address, standby.URL,
		func() { noFault(t, primary.Demote()) }, // a clean stop lets the standby catch up
		func() { noFault(t, standby.Promote()); proxy.Retarget(standby.Addr) }}
}

func mariaDBPair(t *testing.T, b backend) pair {
	primary, successor := servers.For(t, servers.MariaDB), servers.For(t, servers.MariaDB)
	old, next, proxy := b.openDB(t, primary.URL), b.openDB(t, successor.URL), servers.ProxyFor(t, primary.Addr)
	user := []string{"CREATE USER app", "GRANT ALL ON test.* TO app"} // root may write to a read-only server
	execAll(t, old, user...)
	execAll(t, next, user...)
	return pair{strings.Replace(primary.Via(proxy), "root@", "app@", 1), successor.URL,
		func() { execAll(t, old, "SET GLOBAL read_only = ON") },
		func() {
			tables, err := old.QueryContext(t.Context(), "SHOW TABLES")
			noFault(t, err)
			defer tables.Close()
			for tables.Next() { // which are still empty
				var name, definition string
				noFault(t, tables.Scan(&name))
				noFault(t, old.QueryRowContext(t.Context(), "SHOW CREATE TABLE "+name).Scan(&name, &definition))
				execAll(t, next, definition)
			}
			noFault(t, tables.Err())
			proxy.Retarget(successor.Addr)
		}}
}

// Each pool is full of sessions on the old primary, which answer reads and refuse writes.
func TestFailoverLeavesReadOnlySessions(t *testing.T) {
	takeTurn(t)
	eachAtOnce(t, func(t *testing.T, b backend) {
		if b.dialect == sqlstore.MySQL {
			failOver(t, b, mariaDBPair(t, b))
			return
		}
		t.Run("direct", func(t *testing.T) { failOver(t, b, postgresPair(t, b, false)) })
		t.Run("behind PgBouncer", func(t *testing.T) { failOver(t, b, postgresPair(t, b, true)) })
	}, sqlServers...)
}

func failOver(t *testing.T, b backend, p pair) {
	const poolSize = 16
	all := map[string]*subscriber{}
	for name, u := range b.usages() {
		all[name] = u.subscribe(t, p.address, poolSize)
	}
	p.demote()
	for _, s := range all {
		awaitCondition(t, "the pool is full of sessions", func() bool {
			for range poolSize {
				tx, err := s.db.BeginTx(t.Context(), &sql.TxOptions{ReadOnly: true})
				if err != nil {
					return false
				}
				defer tx.Rollback()
			}
			return true
		})
	}
	p.promote()
	runAtOnce(t, all, func(t *testing.T, s *subscriber) {
		orders := numbered("order", 40)
		deliverAll(t, s.wrap(s.guard(), nil), 2, orders)
		s.wantOnce(t, p.successor, orders...)
	})
}
