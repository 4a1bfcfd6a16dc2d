package integration

import (
	"context"
	"crypto/rand"
	"database/sql"
	"fmt"
	"sync/atomic"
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
	t.Parallel()
	eachAtOnce(t, func(t *testing.T, b backend) {
		_, address := b.borrow(t)
		c, err := b.open(t.Context(), address, rand.Text(), ttl)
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

const anyExpired = "(SELECT 1 AS one FROM idempotency_keys WHERE purge_at = 1 LIMIT 1) expired"

// addExpiredRows adds that many times 10,000 rows. Each id is the digits a.d to e.d,
// which the expression for its namespace may use.
func addExpiredRows(t *testing.T, b backend, db *sql.DB, tenThousands int, namespace string) {
	id := map[sqlstore.Dialect]string{
		sqlstore.Postgres: "(a.d || b.d || c.d || d.d || e.d)::bytea",
		sqlstore.MySQL:    "CONCAT(a.d, b.d, c.d, d.d, e.d)",
		sqlstore.SQLite:   "CAST(a.d || b.d || c.d || d.d || e.d AS BLOB)",
	}[b.dialect]
	execAll(t, db, "CREATE TABLE digits (d CHAR(1))",
		"INSERT INTO digits VALUES ('0'), ('1'), ('2'), ('3'), ('4'), ('5'), ('6'), ('7'), ('8'), ('9')",
		fmt.Sprintf("INSERT INTO idempotency_keys SELECT %s, %s, 1, 'done', 0, 0, NULL, 1, 1"+
			" FROM digits a, digits b, digits c, digits d, digits e WHERE e.d < '%d'", id, namespace, tenThousands))
}

// countDeletes returns a function that tells how many DELETE statements the server has run since.
func countDeletes(t *testing.T, b backend, db *sql.DB) func() int {
	switch b.dialect {
	case sqlstore.Postgres:
		execAll(t, db, "CREATE TABLE deletes ()",
			"CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN INSERT INTO deletes DEFAULT VALUES; RETURN NULL; END'",
			"CREATE TRIGGER note AFTER DELETE ON idempotency_keys EXECUTE PROCEDURE note()")
		return func() int { return countRows(t, db, "deletes") }
	case sqlstore.MySQL:
		total := func() (n int) {
			noFault(t, db.QueryRow("SHOW GLOBAL STATUS LIKE 'Com_delete_multi'").Scan(new(string), &n))
			return n
		}
		before := total()
		return func() int { return total() - before }
	}
	return nil
}

func TestOneDeliverySweepsEveryNamespace(t *testing.T) {
	eachAtOnce(t, func(t *testing.T, b backend) {
		skipBulkOnRacedSQLite(t, b)
		c := b.connect(t, b.borrowAsAdvised(t), "billing")
		addExpiredRows(t, b, c.db, 5, "CONCAT(c.d, d.d, CASE WHEN b.d < '5' THEN 'x' ELSE 'y' END)") // 200 of them
		deletes := countDeletes(t, b, c.db)
		wantErr(t, c.guard().Wrap(new(runCounter).handle)(t.Context(), "first"), nil)
		awaitCondition(t, "the expired rows are gone", func() bool {
			time.Sleep(100 * time.Millisecond)
			return countRows(t, c.db, anyExpired) == 0
		})
		wantSeen(t, c.store, "first", true)
		if deletes != nil {
			if n := deletes(); n == 0 || n > 200 {
				t.Errorf("%d statements removed 50,000 rows, want about 100", n)
			}
		}
	}, sqlBackends...)
}

// Batches add rows as fast as they can, and each row expires at once.
func TestSweepKeepsUpWithBatches(t *testing.T) {
	const workers, size = 4, 200
	eachAtOnce(t, func(t *testing.T, b backend) {
		skipBulkOnRacedSQLite(t, b)
		c := b.connectWith(t, b.borrowAsAdvised(t), "billing", sqlstore.Options{TTL: time.Millisecond})
		g := c.guard()
		g.Lease, g.Wait = time.Second, hangLimit // a row is kept for its lease too
		handle := g.WrapBatch(func(_ context.Context, ids []string) (int, error) { return len(ids), nil })
		var written atomic.Int64
		start := time.Now()
		atOnce(workers, func(int) {
			for time.Since(start) < 5*time.Second || written.Load() < 10_000 {
				_, err := handle(t.Context(), numbered(rand.Text(), size))
				wantErr(t, err, nil)
				written.Add(size)
			}
		})
		left := countRows(t, c.db, fmt.Sprint("idempotency_keys WHERE purge_at < ", time.Now().UnixMilli()))
		if t.Log(written.Load(), "rows written,", left, "expired and left"); left > int(written.Load())/2 {
			t.Fail()
		}
	}, sqlBackends...)
}

func TestSweepUnderTraffic(t *testing.T) {
	eachAtOnce(t, func(t *testing.T, b backend) {
		skipBulkOnRacedSQLite(t, b)
		address := b.borrowAsAdvised(t)
		cs := []connection{b.connect(t, address, "billing"), b.connect(t, address, "billing")}
		addExpiredRows(t, b, cs[0].db, 2, "CASE e.d WHEN '1' THEN 'retired' ELSE 'billing' END")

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
				for i := 0; i == 0 || i < 5000 && swept.Err() == nil; i++ {
					for _, id := range []string{fmt.Sprintf("%04d0", (2*i+w)*61%10_000), rand.Text()} {
						wantErr(t, handle(t.Context(), id), nil)
						live[w] = append(live[w], id)
					}
					time.Sleep(10 * time.Millisecond)
				}
				wantEqual(t, "runs", int(runs.Load()), len(live[w]))
			})
		}()
		awaitSweep(t, cs[0], anyExpired)
		stop()
		<-ended
		for _, ids := range live {
			for _, id := range ids {
				wantSeen(t, cs[0].store, id, true)
			}
		}
	}, "pgx", "mariadb", "sqlite")
}
