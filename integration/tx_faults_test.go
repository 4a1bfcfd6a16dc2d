package integration

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	_ "github.com/uptrace/bun/driver/pgdriver"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/integration/internal/servers"
	"github.com/idempotency/idempotency/sqlstore"
)

// These do not depend on the isolation level. Each has a rig of its own.
var txFaults = []txCheck{
	txCheckOf("a handler drains after a cancellation", (*txRig).handlerDrains),
	txCheckOf("an interrupted statement is an ordinary failure", (*txRig).interruptedStatement),
	txCheckOf("a hung handler loses its transaction", (*txRig).hungHandler),
	txCheckOf("heartbeats keep copies out", (*txRig).heartbeatsKeepCopiesOut, (*txRig).hasServer),
	txCheckOf("a dark network costs one lease", (*txRig).darkNetwork, (*txRig).hasServer),
	txCheckOf("a deadline ends the wait for a commit", (*txRig).deadlineInTheDark, (*txRig).hasServer),
	txCheckOf("an unconfirmed commit is no success", (*txRig).unconfirmedCommit, (*txRig).hasServer),
	txCheckOf("a lost connection is forgiven once", (*txRig).lostConnection, (*txRig).hasServer),
	txCheckOf("waiting for a connection is not counted", (*txRig).busyPool),
	txCheckOf("a flaky decorated store keeps the count", (*txRig).flakyStore),
	txCheckOf("the handler switches schema", (*txRig).switchedSchema, (*txRig).hasServer),
	txCheckOf("a swallowed deadlock is not recorded", (*txRig).swallowedDeadlock, (*txRig).hasServer),
	txCheckOf("writes after a transaction's end are not repeated", (*txRig).writesAfterTheEnd, (*txRig).onMySQL),
	txCheckOf("a deadlock in a prepared statement is retried", (*txRig).preparedDeadlock, (*txRig).onMySQL),
	txCheckOf("the handler remembers its own id", (*txRig).remembersItself),
	txCheckOf("the transactor is on another database", (*txRig).anotherDatabase, (*txRig).adapts),
	txCheckOf("found rows are not taken for changed ones", (*txRig).foundRows, (*txRig).onMySQL),
}

func TestTransactionFaults(t *testing.T) {
	eachAtOnce(t, func(t *testing.T, b backend) { runTxChecks(t, b, txFaults) }, sqlBackends...)
}

// Bun's driver commits an aborted transaction without an error, and drops a
// connection on which a statement met one.
func TestTransactionsOnPgdriver(t *testing.T) {
	b := backend{name: "pgdriver", start: oneServer(servers.Postgres), driver: "pg", dialect: sqlstore.Postgres}
	runTxChecks(t, b, []txCheck{
		txCheckOf("copies are written once", (*txRig).copiesAreWrittenOnce),
		txCheckOf("the first commit wins", (*txRig).firstCommitWins),
		txCheckOf("conflicts are not counted", (*txRig).conflictsAreNotCounted),
		txCheckOf("a failed run leaves nothing", (*txRig).failedRunLeavesNothing),
		txCheckOf("a handler that ends its transaction is poison", (*txRig).endingIsPoison),
		txCheckOf("a lost connection is forgiven once", (*txRig).lostConnection),
	})
}

func runTxChecks(t *testing.T, b backend, checks []txCheck) {
	database, tests := startTxDatabase(t, b), map[string]func(*testing.T){}
	for _, wrapper := range txWrappers {
		for _, check := range checks {
			if r := (txRig{txDatabase: database, txWrapper: wrapper, poolSize: 4}); check.appliesTo(&r) {
				tests[wrapper.name+","+check.name] = func(t *testing.T) { check.run(r.open(t), t) }
			}
		}
	}
	runTogether(t, 12, tests)
}

func (r *txRig) handlerDrains(t *testing.T) { r.drains(t, time.Second, 3*time.Second) }

func (r *txRig) drains(t *testing.T, lease, duration time.Duration) {
	for _, result := range []error{nil, errDeclined} {
		m, g := txMessages(1)[0], strict(t, r.one.guard())
		ctx, cancel := context.WithCancel(t.Context())
		g.Lease = lease
		wantErr(t, r.one.wrap(g, func(c *txCall) error {
			if cancel(); result == nil {
				time.Sleep(duration)
			}
			c.ctx = context.WithoutCancel(c.ctx)
			return errors.Join(r.write(c), result)
		}).deliver(ctx, m), result)
		r.wantRecord(t, idempotency.Record{Done: result == nil}, m)
		r.deliver(t, m)
		r.wantRows(t, 1, m)
	}
}

// Drivers interrupt a statement by closing its connection, and SQLite by rolling back.
func (r *txRig) interruptedStatement(t *testing.T) {
	slow := map[sqlstore.Dialect]string{
		sqlstore.Postgres: "SELECT pg_sleep(3)",
		sqlstore.MySQL:    "DO SLEEP(3)",
		sqlstore.SQLite: "WITH RECURSIVE c(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM c WHERE n < 1e9) INSERT INTO " +
			string(r.ledger) + " SELECT n FROM c WHERE n = 0",
	}[r.dialect]
	m := txMessages(1)[0]
	ctx, cancel := context.WithCancel(t.Context())
	err := r.one.wrap(strict(t, r.one.guard()), r.writeThen(func(c *txCall) error {
		time.AfterFunc(50*time.Millisecond, cancel)
		return c.exec(slow)
	})).deliver(ctx, m)
	if err == nil || idempotency.Permanent(err) {
		t.Errorf("got %v, want an error that is worth a redelivery", err)
	}
	r.wantRecord(t, idempotency.Record{}, m)
	wantErr(t, r.one.wrap(r.one.guard(), r.write).deliver(t.Context(), m), nil)
	r.wantRows(t, 1, m)
}

// The successor needs a lock that the hung handler's transaction holds.
func (r *txRig) hungHandler(t *testing.T) {
	m, g, unique := txMessages(1)[0], r.one.guard(), txLedger(r.newTable(t, "id VARCHAR(64) PRIMARY KEY"))
	g.Lease = txLease
	write := r.writeThen(func(c *txCall) error { return c.exec(unique.insert(m)) })
	for hung := false; !hung; { // on a loaded machine the deadline can come first
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		err := r.one.wrap(g, func(c *txCall) error {
			if err := write(c); err != nil {
				return err
			}
			hung = true
			bounded, cancel := context.WithTimeout(t.Context(), 30*time.Second)
			defer cancel()
			wantErr(t, r.other.wrap(r.other.guard(), write).deliver(bounded, m), nil)
			return nil
		}).deliver(ctx, m)
		cancel()
		wantErr(t, err, context.DeadlineExceeded)
	}
	r.wantRows(t, 1, m)
}

func (r *txRig) heartbeatsKeepCopiesOut(t *testing.T) {
	messages, g, copies := txMessages(3), r.one.guard(), r.other.guard()
	g.Lease, copies.Wait = 2*time.Second, -1
	outlast := sync.OnceFunc(func() { time.Sleep(g.Lease + g.Lease/4) })
	wantErr(t, r.one.wrap(g, r.writeThen(func(c *txCall) error {
		outlast()
		for _, m := range c.messages {
			wantErr(t, r.other.store.Forget(t.Context(), m), nil)
			r.wantRecord(t, idempotency.Record{Running: true}, m)
			wantErr(t, r.other.wrap(copies, r.write).deliver(t.Context(), m), idempotency.ErrInFlight)
		}
		return nil
	})).deliver(t.Context(), messages...), nil)
	r.wantRows(t, 1, messages...)
}

func (r *txRig) behindProxy(t *testing.T) (*txWorker, *servers.Proxy) {
	proxy := servers.ProxyFor(t, r.server.Addr)
	w := r.worker(t, r.server.Via(proxy), r.poolSize)
	t.Cleanup(func() { proxy.Vanish(false); proxy.Reset() }) // or closing the pool would wait
	return w, proxy
}

func (r *txRig) darkNetwork(t *testing.T) {
	w, proxy := r.behindProxy(t)
	messages, g := txMessages(2), strict(t, w.guard())
	g.Lease = time.Second
	vanish := sync.OnceFunc(func() {
		proxy.Vanish(true)
		wantErr(t, r.replicas(t, r.write)[1].deliver(t.Context(), messages...), nil)
		// Dark connections fill the pool of lib/pq for good, and a pgxpool for a while.
		if proxy.Vanish(false); r.backend.name == "pq" || w.pool != nil {
			proxy.Reset()
		}
	})
	wantErr(t, w.wrap(g, r.writeThen(func(*txCall) error { vanish(); return nil })).deliver(t.Context(), messages...), nil)
	r.wantRows(t, 1, messages...)
}

// But for the deadline, the delivery would wait for an hour.
func (r *txRig) deadlineInTheDark(t *testing.T) {
	w, proxy := r.behindProxy(t)
	m, g := txMessages(1)[0], strict(t, w.guard())
	g.Lease = time.Hour
	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Second)
	defer cancel()
	err := w.wrap(g, func(*txCall) error { proxy.Vanish(true); return nil }).deliver(ctx, m)
	wantErr(t, err, idempotency.ErrUnavailable)
	wantSeen(t, r.other.store, m, false)
}

// Each reply after the handler's return is lost in turn, with its connection.
func (r *txRig) unconfirmedCommit(t *testing.T) {
	w, proxy := r.behindProxy(t)
	for _, wait := range []time.Duration{-1, hangLimit} {
		for committed, passed := false, 0; !committed && passed < 10; passed++ {
			m, g, runs := txMessages(1)[0], strict(t, w.guard()), 0
			g.Wait, g.Lease = wait, 2*time.Second
			g.Observe = func(_ context.Context, e idempotency.Event) {
				committed = committed || e.Outcome == idempotency.Skipped
				wantEqual(t, "unrecorded", e.Outcome == idempotency.Unrecorded, false)
			}
			dropped := proxy.Dropped()
			err := w.wrap(g, r.writeThen(func(*txCall) error {
				if runs++; runs == 1 {
					proxy.DropReplyAfter(passed)
				}
				return nil
			})).deliver(t.Context(), m)
			if proxy.DropReplies(0); err == nil {
				r.wantRows(t, 1, m)
			} else if wait > 0 || !errors.Is(err, idempotency.ErrUnavailable) {
				t.Errorf("with a Wait of %v, after %d replies: %v", wait, passed, err)
			}
			committed = committed || proxy.Dropped() == dropped
			r.deliver(t, m)
			r.wantRows(t, 1, m)
		}
	}
}

func (r *txRig) lostConnection(t *testing.T) {
	kill := "SELECT pg_terminate_backend(pg_backend_pid())"
	if r.onMySQL() {
		kill = "KILL CONNECTION_ID()"
	}
	for name, die := range map[string]txHandler{
		"returned":  func(c *txCall) error { return c.exec(kill) },
		"swallowed": func(c *txCall) error { _ = c.exec(kill); return nil },
	} {
		t.Run(name, func(t *testing.T) {
			messages, runs := txMessages(2), 0
			unlucky, killer := messages[0], messages[1]
			consume := r.one.wrap(r.one.guard(), r.writeThen(func(c *txCall) error {
				if runs++; runs == 1 || c.messages[0] == killer {
					return die(c)
				}
				return nil
			}))
			wantErr(t, consume.deliver(t.Context(), unlucky), nil)
			r.wantRows(t, 1, unlucky)
			if err := consume.deliver(t.Context(), killer); err == nil || idempotency.Permanent(err) {
				t.Errorf("got %v, want an error that is worth a redelivery", err)
			}
			wantEqual(t, "runs", runs, 4)
			r.wantRecord(t, idempotency.Record{Failures: 1}, killer)
		})
	}
}

// Deliveries queue for the one connection, each for longer than its lease.
func (r *txRig) busyPool(t *testing.T) {
	w, messages := r.worker(t, r.address, 1), txMessages(4)
	g := strict(t, w.guard())
	g.Lease = txLease
	consume := w.wrap(g, r.writeThen(func(*txCall) error { time.Sleep(g.Lease * 3 / 2); return nil }))
	atOnce(2*len(messages), func(i int) { wantErr(t, consume.deliver(t.Context(), messages[i/2]), nil) })
	r.wantRows(t, 1, messages...)
}

// A flakyDecorator fails two calls in three: one before it takes effect, and one after.
type flakyDecorator struct {
	*sqlstore.Store
	calls *atomic.Int64
}

func (d flakyDecorator) call(step func() error) error {
	switch d.calls.Add(1) % 3 {
	case 0:
		return step()
	case 2:
		_ = step()
	}
	return errors.New("the call was lost")
}

func (d flakyDecorator) Claim(ctx context.Context, claims []idempotency.Claim, lease time.Duration) error {
	return d.call(func() error { return d.Store.Claim(ctx, claims, lease) })
}

func (d flakyDecorator) Finish(ctx context.Context, claims []idempotency.Claim) error {
	return d.call(func() error { return d.Store.Finish(ctx, claims) })
}

func (r *txRig) flakyStore(t *testing.T) {
	messages, g, calls, runs := txMessages(2), r.one.guard(), new(atomic.Int64), 0
	g.Store, g.MaxAttempts = flakyDecorator{r.one.store, calls}, 3
	failing := r.one.wrap(g, func(*txCall) error { runs++; return errDeclined })
	for _, want := range []error{errDeclined, errDeclined, errDeclined, idempotency.ErrExhausted} {
		wantErr(t, failing.deliver(t.Context(), messages[0]), want)
	}
	wantEqual(t, "runs", runs, 3)
	wantErr(t, r.one.wrap(g, r.write).deliver(t.Context(), messages[1], messages[1]), nil)
	r.wantRows(t, 1, messages[1])
	wantEqual(t, "the decorator was called", calls.Load() > 0, true)
}

// The tenant has a table with the name of the store's, and the switch may outlast the transaction.
func (r *txRig) switchedSchema(t *testing.T) {
	tenant, switches := "tenant_"+strings.ToLower(rand.Text()), []string{"SET LOCAL search_path = ", "SET search_path = "}
	if r.onMySQL() {
		switches = []string{"USE "}
	}
	execAll(t, r.admin, "CREATE SCHEMA "+tenant)
	execAll(t, r.admin, schemaOf(t, r.dialect, tenant+"."+r.table)...)
	execAll(t, r.admin, fmt.Sprintf("CREATE TABLE %s.%s (id VARCHAR(64))", tenant, r.ledger))
	g := strict(t, r.one.guard())
	g.Lease = txLease
	for _, use := range switches {
		m := txMessages(1)[0]
		wantErr(t, r.one.wrap(g, func(c *txCall) error {
			err := c.exec(use + tenant)
			time.Sleep(g.Lease)
			return errors.Join(err, r.write(c))
		}).deliver(t.Context(), m, m), nil)
		(txLedger(tenant+".") + r.ledger).want(t, r.admin, m, 1)
		wantSeen(t, r.other.store, m, true)
	}
	wantEqual(t, "records in the tenant's table", countRows(t, r.admin, tenant+"."+r.table), 0)
}

// loseDeadlock returns the error of a statement of c that is a deadlock's victim.
func (r *txRig) loseDeadlock(t *testing.T, c *txCall, table string, args ...any) error {
	update := func(id int) string { return fmt.Sprintf("UPDATE %s SET n = n + 1 WHERE id = %d", table, id) }
	rival, err := r.admin.Begin()
	noFault(t, err)
	defer rival.Rollback()
	statements := []string{update(1), r.ledger.insert(strings.Repeat("ballast'), ('", 100))} // InnoDB spares the heavier one
	if r.onPostgres() {
		statements[1] = "SET LOCAL deadlock_timeout = '1h'"
	}
	for _, statement := range statements {
		_, err := rival.Exec(statement)
		noFault(t, err)
	}
	if r.onPostgres() { // which looks only once, that long after a wait begins
		noFault(t, c.exec("SET LOCAL deadlock_timeout = '1s'"))
	}
	noFault(t, c.exec(update(0)))
	var waiting sync.WaitGroup
	defer waiting.Wait()
	waiting.Go(func() { _, err := rival.Exec(update(0)); wantErr(t, err, nil) })
	return c.exec(update(1)+strings.Repeat(" AND 1 = ?", len(args)), args...)
}

// On MySQL the session is then in autocommit, where a record would commit alone.
func (r *txRig) swallowedDeadlock(t *testing.T) {
	table := r.newTable(t, "id INT PRIMARY KEY, n INT", "(0, 0), (1, 0)")
	for _, result := range []error{nil, errDeclined} {
		m := txMessages(1)[0]
		err := r.one.wrap(r.one.guard(), r.writeThen(func(c *txCall) error {
			wantText(t, r.loseDeadlock(t, c, table), "eadlock")
			return result
		})).deliver(t.Context(), m)
		if err == nil || idempotency.Permanent(err) != (r.onMySQL() && result == nil) {
			t.Errorf("a handler that returned %v got %v", result, err)
		}
		r.wantRows(t, 0, m)
		wantSeen(t, r.one.store, m, false)
		r.deliver(t, m)
		r.wantRows(t, 1, m)
	}
}

// On MySQL each statement after a deadlock or DDL commits by itself.
func (r *txRig) writesAfterTheEnd(t *testing.T) {
	table := r.newTable(t, "id INT PRIMARY KEY, n INT", "(0, 0), (1, 0)")
	for _, end := range []txHandler{
		func(c *txCall) error { return errors.Join(r.loseDeadlock(t, c, table), r.write(c)) },
		func(c *txCall) error { return errors.Join(r.write(c), c.exec("COMMIT"), errDeclined) },
		func(c *txCall) error {
			return errors.Join(c.exec("CREATE TABLE IF NOT EXISTS "+table+" (id INT)"), r.write(c), c.exec("INSERT INTO "+table+" VALUES (0, 0)"))
		},
	} {
		messages := txMessages(2)
		wantErr(t, r.one.wrap(r.one.guard(), end).deliver(t.Context(), messages...), idempotency.ErrPoison)
		r.wantRows(t, 1, messages[0])
		wantSeen(t, r.one.store, messages[0], false)
	}
}

func (r *txRig) preparedDeadlock(t *testing.T) {
	table, m, runs := r.newTable(t, "id INT PRIMARY KEY, n INT", "(0, 0), (1, 0)"), txMessages(1)[0], 0
	wantErr(t, r.one.wrap(strict(t, r.one.guard()), r.writeThen(func(c *txCall) error {
		if runs++; runs == 1 {
			return r.loseDeadlock(t, c, table, 1)
		}
		return nil
	})).deliver(t.Context(), m), nil)
	wantEqual(t, "runs", runs, 2)
	r.wantRows(t, 1, m)
}

// A record made beside the transaction would roll that back, and then pass for its success.
func (r *txRig) remembersItself(t *testing.T) {
	for rows, result := range []error{errDeclined, nil} {
		m := txMessages(1)[0]
		wantErr(t, r.one.wrap(r.one.guard(), r.writeThen(func(c *txCall) error {
			return errors.Join(r.one.store.Remember(c.ctx, m), result)
		})).deliver(t.Context(), m), result)
		r.wantRows(t, rows, m)
		wantSeen(t, r.one.store, m, result == nil)
	}
}

func (r *txRig) anotherDatabase(t *testing.T) {
	there := txRig{txDatabase: r.txDatabase, txWrapper: r.txWrapper, poolSize: 4}
	if r.hasServer() { // on MySQL one transaction can span all of a server's databases
		there.txDatabase = r.second()
	}
	elsewhere := there.open(t)
	for _, lookalike := range []bool{false, true} {
		if lookalike {
			execAll(t, elsewhere.admin, schemaOf(t, r.dialect, r.table)...)
		}
		messages, runs := txMessages(3), 0
		consume := elsewhere.one.wrap(strict(t, r.one.guard()), elsewhere.writeThen(func(*txCall) error { runs++; return nil }))
		for range 2 {
			err := consume.deliver(t.Context(), messages...)
			wantErr(t, err, idempotency.ErrUnavailable)
			wantText(t, err, "the store's own database")
		}
		wantEqual(t, "a delivery was retried or halved", runs > 2, false)
		elsewhere.wantRows(t, 0, messages...)
		r.wantRecord(t, idempotency.Record{}, messages...)
	}
}

func (r *txRig) foundRows(t *testing.T) {
	r.one = r.worker(t, withParams(r.address, "clientFoundRows=true"), r.poolSize)
	r.firstCommitWins(t)
}
