package integration

import (
	"context"
	"crypto/rand"
	"database/sql"
	"fmt"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/sqlstore"
)

// A txLedger is a table of business rows. It has no key, so a second run shows.
type txLedger string

func newTxLedger(t *testing.T, db *sql.DB) txLedger {
	name := "ledger_" + rand.Text()
	execAll(t, db, "CREATE TABLE "+name+" (id VARCHAR(64))")
	return txLedger(name)
}

func (l txLedger) insert(id string) string { return fmt.Sprintf("INSERT INTO %s VALUES ('%s')", l, id) }

// then returns a handler that writes its row and goes on to after.
func (l txLedger) then(after func(*sql.Tx) error) func(context.Context, *sql.Tx, string) error {
	return func(ctx context.Context, tx *sql.Tx, id string) error {
		if _, err := tx.ExecContext(ctx, l.insert(id)); err != nil {
			return err
		}
		return after(tx)
	}
}

func (l txLedger) write(ctx context.Context, tx *sql.Tx, id string) error {
	return l.then(func(*sql.Tx) error { return nil })(ctx, tx, id)
}

func (l txLedger) want(t *testing.T, db *sql.DB, id string, rows int) {
	t.Helper()
	wantEqual(t, "rows of "+id, countRows(t, db, fmt.Sprintf("%s WHERE id = '%s'", l, id)), rows)
}

func countRows(t *testing.T, db *sql.DB, from string) (n int) {
	t.Helper()
	var err error
	for range 1000 { // SQLite refuses a reader while another connection commits
		if err = db.QueryRowContext(t.Context(), "SELECT COUNT(*) FROM "+from).Scan(&n); err == nil {
			return n
		} else if !strings.Contains(err.Error(), "SQLITE_BUSY") {
			break
		}
		time.Sleep(10 * time.Millisecond)
	}
	t.Fatal(err)
	return 0
}

// contendForRows delivers copies of some ids to every connection at once.
func contendForRows(t *testing.T, l txLedger, cs ...connection) {
	const ids = 8
	handlers := make([]func(context.Context, string) error, len(cs))
	for i, c := range cs {
		g := c.guard()
		g.Wait = time.Minute
		handlers[i] = sqlstore.WrapTx(g, l.write)
	}
	atOnce(4*ids*len(cs), func(i int) {
		wantErr(t, handlers[i%len(cs)](t.Context(), strconv.Itoa(i/len(cs)%ids)), nil)
	})
	for i := range ids {
		l.want(t, cs[0].db, strconv.Itoa(i), 1)
	}
}

func panicOf(f func()) (text string) {
	defer func() { text = fmt.Sprint(recover()) }()
	f()
	return ""
}

func sendNoEmail(context.Context, *sql.Tx, string) error { return errDeclined }

func TestWrapTx(t *testing.T) {
	eachAtOnce(t, func(t *testing.T, b backend) {
		_, address := b.start(t)
		t.Run("long handler", func(t *testing.T) { testLongTx(t, b, address) })
		t.Run("outside the transaction", func(t *testing.T) { testTxLease(t, b, address) })
		t.Run("two consumers on one store", func(t *testing.T) {
			c := b.connect(t, address, "shared")
			l := newTxLedger(t, c.db)
			charge, email := sqlstore.WrapTx(c.guard(), l.write), sqlstore.WrapTx(c.guard(), sendNoEmail)
			wantErr(t, charge(t.Context(), "order"), nil)
			wantText(t, email(t.Context(), "order"), "sendNoEmail")
		})
		t.Run("registration", func(t *testing.T) {
			g, l := b.connect(t, address, "billing").guard(), txLedger("unused")
			for mistake, register := range map[string]func(){
				"sqlstore.New":      func() { sqlstore.WrapTx(idempotency.Guard[string]{}, l.write) },
				"InMemoryStore":     func() { sqlstore.WrapTx(idempotency.Guard[string]{Store: idempotency.NewInMemoryStore()}, l.write) },
				"transactor is nil": func() { sqlstore.WrapIn(g, nil, l.write) },
				"pool is nil":       func() { sqlstore.Pgx((*pgxpool.Pool)(nil)) },
				"got a transaction": func() { sqlstore.Pgx(pgx.Tx(new(pgxpool.Tx))) },
				"handler is nil":    func() { sqlstore.WrapTx(g, nil) },
				"Key":               func() { sqlstore.WrapTx(idempotency.Guard[string]{Store: g.Store}, l.write) },
			} {
				if text := panicOf(register); !strings.Contains(text, mistake) {
					t.Errorf("got the panic %q, want one with %q", text, mistake)
				}
			}
		})
	}, sqlBackends...)
}

// testTxLease checks the times when no lock stands in for the lease.
func testTxLease(t *testing.T, b backend, address string) {
	const lease = 300 * time.Millisecond
	c, other, ctx := b.connect(t, address, "leases"), b.connect(t, address, "leases"), t.Context()
	l, g, copies := newTxLedger(t, c.db), c.guard(), other.guard()
	g.Lease, g.MaxAttempts, copies.MaxAttempts = lease, 1, 1

	// Take the pool's one connection between a claim and its transaction, and
	// keep it until a copy has taken over. Waiting for it is no attempt.
	c.db.SetMaxOpenConns(1)
	g.Wait = time.Minute
	for starved := false; !starved; {
		id, result := rand.Text(), make(chan error, 1)
		go func() { result <- sqlstore.WrapTx(g, l.write)(ctx, id) }()
		for asking := true; asking; {
			conn, err := c.db.Conn(ctx)
			noFault(t, err)
			time.Sleep(10 * time.Millisecond)
			if starved = countRows(t, other.db, "idempotency_keys WHERE namespace = 'leases' AND state = 'open'") == 1; starved {
				wantErr(t, sqlstore.WrapTx(copies, l.write)(ctx, id), nil)
			}
			asking = !starved && len(result) == 0
			noFault(t, conn.Close())
		}
		wantErr(t, <-result, nil)
		l.want(t, c.db, id, 1)
	}
	c.db.SetMaxOpenConns(0)

	g.Lease, copies.Wait = 2*time.Second, -1
	g.DeadLetter = func(context.Context, string, error) error {
		wantErr(t, sqlstore.WrapTx(copies, l.write)(ctx, "slow"), idempotency.ErrInFlight)
		return nil
	}
	wantErr(t, sqlstore.WrapTx(g, l.then(func(*sql.Tx) error { time.Sleep(g.Lease); return errDeclined }))(ctx, "slow"), nil)
	l.want(t, c.db, "slow", 0)
}

// testLongTx holds a transaction open past its lease and its row's retention.
func testLongTx(t *testing.T, b backend, address string) {
	const lease, ttl = 500 * time.Millisecond, 2 * time.Second
	opts := sqlstore.Options{Table: "held", TTL: ttl, Isolation: sql.LevelRepeatableRead}
	owner, ctx := b.connectWith(t, address, "billing", opts), t.Context()
	other := b.connectWith(t, address, "billing", sqlstore.Options{Table: "held"})
	l, g, copies := newTxLedger(t, owner.db), owner.guard(), other.guard()
	g.Lease, g.Wait, copies.Wait = lease, time.Minute, time.Minute
	waited := make(chan error, 1)
	err := sqlstore.WrapTx(g, l.then(func(*sql.Tx) error {
		go func() { waited <- sqlstore.WrapTx(copies, l.write)(ctx, "held") }()
		if b.dialect == sqlstore.SQLite { // which has one writer at a time
			time.Sleep(2 * lease)
			return nil
		}
		brief := b.connectWith(t, address, "brief", sqlstore.Options{Table: "held", TTL: time.Millisecond})
		time.Sleep(lease + ttl)
		// All of this ends while the row is locked, so none of it can have waited for the lock.
		bounded, cancel := context.WithTimeout(ctx, 30*time.Second)
		defer cancel()
		group := []idempotency.Claim{{ID: "a", Token: 1}, {ID: "held", Token: 2}, {ID: "z", Token: 3}}
		for range 2 { // new ids, then released ones
			wantErr(t, other.store.Claim(bounded, group, time.Minute), nil)
			wantEqual(t, "answers", [3]idempotency.ClaimState{group[0].State, group[1].State, group[2].State},
				[3]idempotency.ClaimState{idempotency.Acquired, idempotency.Running, idempotency.Acquired})
			wantErr(t, other.store.Renew(bounded, group, time.Minute), nil)
			wantErr(t, other.store.Finish(bounded, group), nil)
		}
		group[0].State, group[2].State = idempotency.Done, idempotency.Done
		wantErr(t, other.store.Finish(bounded, group), nil)
		wantErr(t, other.store.Forget(bounded, "held"), nil)
		wantErr(t, brief.store.Remember(bounded, "stale"), nil)
		awaitSweep(t, brief, "held WHERE id = 'stale'")
		return nil
	}))(ctx, "held")
	if err != nil {
		t.Fatal(err)
	}
	wantErr(t, <-waited, nil)
	l.want(t, owner.db, "held", 1)
}
