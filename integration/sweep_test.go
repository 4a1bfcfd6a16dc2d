package integration

import (
	"context"
	"crypto/rand"
	"fmt"
	"testing"
	"time"

	"github.com/idempotency/idempotency/sqlstore"
)

// awaitSweep writes, as that drives the clean-up, until the rows are gone.
func awaitSweep(t *testing.T, c connection, rows string) {
	t.Helper()
	for start := time.Now(); countRows(t, c.db, rows) > 0; time.Sleep(50 * time.Millisecond) {
		if time.Since(start) > 2*time.Minute {
			t.Fatalf("rows are left in %s", rows)
		}
		wantErr(t, c.store.Remember(t.Context(), "traffic"), nil)
	}
}

func TestRetention(t *testing.T) {
	const ttl = time.Second
	eachAtOnce(t, func(t *testing.T, b backend) {
		_, address := b.start(t)
		c, err := b.open(t.Context(), address, "billing", ttl)
		if err != nil {
			t.Fatal(err)
		}
		defer c.Close()
		g := c.guard()
		g.MaxAttempts = 1
		wantErr(t, g.Wrap(decline)(t.Context(), "failed"), errDeclined)

		// Copies keep coming, and must not extend the retention.
		var runs runCounter
		start := time.Now()
		for ; runs.Load() < 2 && time.Since(start) < time.Minute; time.Sleep(20 * time.Millisecond) {
			wantErr(t, g.Wrap(runs.handle)(t.Context(), "done"), nil)
		}
		if kept := time.Since(start); runs.Load() != 2 || kept < ttl {
			t.Errorf("%d runs in %v, want the second once %v has passed", runs.Load(), kept, ttl)
		}
		wantErr(t, g.Wrap(runs.handle)(t.Context(), "failed"), nil) // its count has expired too
	})
}

func TestSweepUnderTraffic(t *testing.T) {
	eachAtOnce(t, func(t *testing.T, b backend) {
		skipBulkOnRacedSQLite(t, b)
		_, address := b.start(t)
		cs := []connection{b.connect(t, address, "billing"), b.connect(t, address, "billing")}
		db, id := cs[0].db, "a.d || b.d || c.d || d.d || e.d"
		switch b.dialect {
		case sqlstore.Postgres:
			id = "(" + id + ")::bytea"
		case sqlstore.MySQL:
			id = "CONCAT(a.d, b.d, c.d, d.d, e.d)"
		case sqlstore.SQLite:
			id = "CAST(" + id + " AS BLOB)"
		}
		execAll(t, db, "CREATE TABLE digits (d CHAR(1))",
			"INSERT INTO digits VALUES ('0'), ('1'), ('2'), ('3'), ('4'), ('5'), ('6'), ('7'), ('8'), ('9')",
			"INSERT INTO idempotency_keys SELECT "+id+", CASE e.d WHEN '9' THEN 'retired' ELSE 'billing' END, 1, 'done', 0, 0, NULL, 1, 1"+
				" FROM digits a, digits b, digits c, digits d, digits e")

		// Traffic takes expired ids again, from under the cleaners, as well as new ones.
		swept, stop := context.WithCancel(t.Context())
		live, ended := make([][]string, len(cs)), make(chan struct{})
		defer func() { stop(); <-ended }()
		go func() {
			defer close(ended)
			atOnce(len(cs), func(w int) {
				var runs runCounter
				g := cs[w].guard()
				g.Wait = time.Minute
				handle := g.Wrap(runs.handle)
				for i := 0; i == 0 || i < 10_000 && swept.Err() == nil; i++ {
					for _, id := range []string{fmt.Sprintf("%04d%d", i*61%10_000, w), rand.Text()} {
						wantErr(t, handle(t.Context(), id), nil)
						live[w] = append(live[w], id)
					}
					time.Sleep(10 * time.Millisecond)
				}
				wantEqual(t, "runs", int(runs.Load()), len(live[w]))
			})
		}()
		awaitSweep(t, cs[0], "(SELECT 1 AS one FROM idempotency_keys WHERE purge_at = 1 LIMIT 1) expired")
		stop()
		<-ended
		for _, ids := range live {
			for _, id := range ids {
				wantSeen(t, cs[0].store, id, true)
			}
		}
	}, "pgx", "mariadb", "sqlite")
}
