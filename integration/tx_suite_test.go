package integration

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/sqlstore"
)

const txLease = 300 * time.Millisecond

var txLevels = map[sqlstore.Dialect][]sql.IsolationLevel{
	sqlstore.Postgres: {sql.LevelReadCommitted, sql.LevelRepeatableRead, sql.LevelSerializable},
	sqlstore.MySQL:    {sql.LevelReadUncommitted, sql.LevelReadCommitted, sql.LevelRepeatableRead, sql.LevelSerializable},
	sqlstore.SQLite:   {sql.LevelSerializable},
}

var txSuite = []txCheck{
	txCheckOf("copies are written once", (*txRig).copiesAreWrittenOnce),
	txCheckOf("the isolation level is honoured", (*txRig).isolationIsHonoured, (*txRig).hasServer),
	txCheckOf("a handler outlasts several leases", (*txRig).handlerOutlastsLeases),
	txCheckOf("the first commit wins", (*txRig).firstCommitWins, (*txRig).hasServer),
	txCheckOf("conflicts are not counted", (*txRig).conflictsAreNotCounted),
	txCheckOf("a failed run leaves nothing", (*txRig).failedRunLeavesNothing),
	txCheckOf("a handler that ends its transaction is poison", (*txRig).endingIsPoison),
	txCheckOf("Key and RequireKey", (*txRig).keysAreHonoured),
	txCheckOf("Fingerprint and OnDuplicate", (*txRig).duplicateSettingsAreHonoured),
	txCheckOf("MaxAttempts and DeadLetter", (*txRig).attemptsAreHonoured),
	txCheckOf("Wait and Observe", (*txRig).waitIsHonoured),
	txCheckOf("a batch has copies and keyless messages", (*txRig).mixedBatch, (*txRig).batches),
	txCheckOf("batches overlap in opposite orders", (*txRig).oppositeBatches, (*txRig).batches),
	txCheckOf("halving charges only the bad message", (*txRig).halving, (*txRig).batches),
}

func TestTransactions(t *testing.T) {
	eachAtOnce(t, func(t *testing.T, b backend) {
		database, tests := startTxDatabase(t, b), map[string]func(*testing.T){}
		for _, wrapper := range txWrappers {
			for _, level := range txLevels[b.dialect] {
				for _, size := range []int{1, 16} {
					// A plainTransactor differs from WrapTx in how it gets its connection, not in its SQL.
					if wrapper.in && b.driver != "pgx" && level != sql.LevelSerializable {
						continue
					}
					tests[fmt.Sprintf("%s,%s,pool=%d", wrapper.name, level, size)] = func(t *testing.T) {
						r := txRig{txDatabase: database, txWrapper: wrapper, level: level, poolSize: size}.open(t)
						for _, check := range txSuite {
							if check.appliesTo(r) {
								t.Run(check.name, func(t *testing.T) { check.run(r, t) })
							}
						}
					}
				}
			}
		}
		tests["A handler drains past the default lease"] = func(t *testing.T) { // which sorts first, as it takes longest
			txRig{txDatabase: database, txWrapper: txWrapper{in: b.driver == "pgx"}, poolSize: 16}.open(t).drains(t, 0, 17*time.Second)
		}
		runTogether(t, 9, tests)
	}, sqlBackends...)
}

// replicas wraps a handler on both workers, with strict guards.
func (r *txRig) replicas(t *testing.T, h txHandler) [2]txConsumer {
	return [2]txConsumer{r.one.wrap(strict(t, r.one.guard()), h), r.other.wrap(strict(t, r.other.guard()), h)}
}

func (r *txRig) copiesAreWrittenOnce(t *testing.T) {
	messages, replicas := txMessages(6), r.replicas(t, r.write)
	atOnce(12, func(i int) { wantErr(t, replicas[i%2].deliver(t.Context(), messages[i/4*2:][:2]...), nil) })
	r.wantRows(t, 1, messages...)
	r.wantRecord(t, idempotency.Record{Done: true}, messages...)
}

func (r *txRig) isolationIsHonoured(t *testing.T) {
	var got string
	ask := func(c *txCall) error { return c.scan("SHOW transaction_isolation", &got) }
	if r.onMySQL() { // which tells only the session's level
		table := r.newTable(t, "n INT", "(0)")
		ask = func(c *txCall) error { got = r.levelSeenBy(t, c, table).String(); return nil }
	}
	wantErr(t, r.one.wrap(r.one.guard(), ask).deliver(t.Context(), txMessages(1)...), nil)
	wantEqual(t, "level", strings.ToLower(got), strings.ToLower(r.level.String()))
}

// levelSeenBy finds out when c sees another transaction's write.
func (r *txRig) levelSeenBy(t *testing.T, c *txCall, table string) sql.IsolationLevel {
	changed := func() (yes bool) { noFault(t, c.scan("SELECT n FROM "+table, &yes)); return yes }
	changed()
	writer, err := r.admin.Begin()
	noFault(t, err)
	defer writer.Rollback()
	if _, err := writer.Exec("SELECT n FROM " + table + " FOR UPDATE NOWAIT"); err != nil {
		return sql.LevelSerializable
	}
	_, err = writer.Exec("UPDATE " + table + " SET n = 1")
	if noFault(t, err); changed() {
		return sql.LevelReadUncommitted
	} else if noFault(t, writer.Commit()); changed() {
		return sql.LevelReadCommitted
	}
	return sql.LevelRepeatableRead
}

// With a pool of one the lease cannot be renewed, and the copy runs too.
func (r *txRig) handlerOutlastsLeases(t *testing.T) {
	messages, g := txMessages(1), strict(t, r.one.guard())
	g.Lease = txLease
	var copies sync.WaitGroup
	sendCopy := sync.OnceFunc(func() {
		copies.Go(func() { wantErr(t, r.replicas(t, r.write)[1].deliver(t.Context(), messages...), nil) })
		time.Sleep(3 * txLease)
	})
	wantErr(t, r.one.wrap(g, func(c *txCall) error {
		if err := c.scan("SELECT COUNT(*) FROM "+string(r.ledger)+" WHERE id = ''", new(int)); err != nil { // takes the snapshot
			return err
		}
		sendCopy()
		wantErr(t, c.ctx.Err(), nil)
		return r.write(c)
	}).deliver(t.Context(), messages...), nil)
	copies.Wait()
	r.wantRows(t, 1, messages...)
}

// lapse ends the leases of all running claims, as a long freeze would.
func (r *txRig) lapse(t *testing.T, id string) {
	execAll(t, r.admin, fmt.Sprintf("UPDATE %s SET held_until = 1 WHERE id = '%s' AND namespace = 'billing'", r.table, id))
}

func (r *txRig) firstCommitWins(t *testing.T) {
	unique := r.newTable(t, "id VARCHAR(64) PRIMARY KEY")
	for name, write := range map[string]txHandler{
		"the loser's handler succeeds": r.write,
		"the loser's handler meets the winner's row": r.writeThen(func(c *txCall) error {
			return c.exec(txLedger(unique).insert(strings.Join(c.messages, "'), ('")))
		}),
	} {
		t.Run(name, func(t *testing.T) {
			var outcomes []string
			messages, g := txMessages(3), strict(t, r.one.guard())
			g.Lease = time.Hour // so no heartbeat is due
			g.Observe = func(_ context.Context, e idempotency.Event) { outcomes = append(outcomes, e.Outcome.String()) }
			overtake := sync.OnceFunc(func() {
				r.lapse(t, messages[1])
				wantErr(t, r.replicas(t, write)[1].deliver(t.Context(), messages[1]), nil)
			})
			wantErr(t, r.one.wrap(g, func(c *txCall) error {
				if slices.Contains(c.messages, messages[1]) {
					overtake()
				}
				return write(c)
			}).deliver(t.Context(), messages...), nil)
			r.wantRows(t, 1, messages...)
			wantEqual(t, "outcomes", fmt.Sprint(outcomes), "[ran skipped ran]")
		})
	}
}

// Workers update two rows in opposite orders: a deadlock or a serialization failure, by the level.
func (r *txRig) conflictsAreNotCounted(t *testing.T) {
	const workers = 6
	table, messages := r.newTable(t, "id INT PRIMARY KEY, n INT", "(0, 0), (1, 0)"), txMessages(workers)
	replicas := r.replicas(t, func(c *txCall) error {
		first := slices.Index(messages, c.messages[0]) % 2
		err := c.scan("SELECT SUM(n) FROM "+table, new(int))
		for _, id := range []int{first, 1 - first} {
			if time.Sleep(2 * time.Millisecond); err == nil {
				err = c.exec(fmt.Sprintf("UPDATE %s SET n = n + 1 WHERE id = %d", table, id))
			}
		}
		if err != nil && first == 0 {
			return errors.New("only the text is left: " + err.Error())
		}
		return err
	})
	atOnce(workers, func(i int) { wantErr(t, replicas[i%2].deliver(t.Context(), messages[i]), nil) })
	wantEqual(t, "rows with every update", countRows(t, r.admin, fmt.Sprint(table, " WHERE n = ", workers)), 2)
}

func (r *txRig) failedRunLeavesNothing(t *testing.T) {
	failures := map[string]txHandler{"error": declineCall, "panic": func(*txCall) error { panic(errDeclined) }}
	if !r.onMySQL() {
		child := r.newTable(t, "id INT PRIMARY KEY, parent INT REFERENCES %[1]s (id) DEFERRABLE INITIALLY DEFERRED")
		failures["refused commit"] = func(c *txCall) error { wantErr(t, c.exec("INSERT INTO "+child+" VALUES (1, 2)"), nil); return nil }
	}
	if r.onPostgres() {
		failures["swallowed error"] = func(c *txCall) error { _ = c.exec("SELECT 1/0"); return nil }
	}
	for name, failure := range failures {
		t.Run(name, func(t *testing.T) {
			var events []string
			m, g, runs := txMessages(1)[0], r.one.guard(), 0
			g.Observe = func(_ context.Context, e idempotency.Event) {
				events = append(events, fmt.Sprint(e.Outcome, e.Attempt))
			}
			failing := r.one.wrap(g, r.writeThen(func(c *txCall) error { runs++; return failure(c) }))
			panicOf(func() {
				if err := failing.deliver(t.Context(), m); err == nil || idempotency.Permanent(err) {
					t.Errorf("got %v, want an error that is worth a redelivery", err)
				}
			})
			wantEqual(t, "runs", runs, 1)
			r.wantRows(t, 0, m)
			r.wantRecord(t, idempotency.Record{Failures: 1}, m)
			wantErr(t, r.one.wrap(g, r.write).deliver(t.Context(), m, m), nil)
			wantEqual(t, "events", fmt.Sprint(events), "[failed 1 ran 2 skipped 0]")
			panicOf(func() { wantEqual(t, "nil for no key", failing.deliver(t.Context(), ":"+m) == nil, false) })
			r.wantRows(t, 1, m)
			r.wantRows(t, 0, ":"+m)
		})
	}
}

func (r *txRig) endingIsPoison(t *testing.T) {
	endings := map[string]txHandler{
		"Commit":   func(c *txCall) error { return c.commit() },
		"Rollback": func(c *txCall) error { return c.rollback() },
		"COMMIT":   func(c *txCall) error { return c.exec("COMMIT") },
		"ROLLBACK": func(c *txCall) error { return c.exec("ROLLBACK") },
	}
	if r.onMySQL() {
		empty := r.newTable(t, "n INT")
		endings["DDL"] = func(c *txCall) error { return c.exec("CREATE TABLE IF NOT EXISTS " + empty + " (n INT)") }
	}
	for name, end := range endings {
		for then, after := range map[string]txHandler{"nil": func(*txCall) error { return nil }, "a write": r.write, "an error": declineCall} {
			if then == "an error" && !r.onPostgres() && name == strings.ToUpper(name) {
				continue // elsewhere that looks like a failed statement that ended the transaction
			}
			t.Run(name+" then "+then, func(t *testing.T) {
				messages, runs := txMessages(2), 0
				consume := r.one.wrap(r.one.guard(), func(c *txCall) error { runs++; wantErr(t, end(c), nil); return after(c) })
				n, err := consume(t.Context(), messages)
				wantErr(t, err, idempotency.ErrPoison)
				wantEqual(t, "finished", n, 0)
				wantEqual(t, "runs", runs, 1)
				wantSeen(t, r.one.store, messages[0], false)
				wantSeen(t, r.one.store, messages[1], false)
				wantErr(t, consume.deliver(t.Context(), ":no key"), idempotency.ErrPoison)
			})
		}
	}
}

func (r *txRig) keysAreHonoured(t *testing.T) {
	m, g := txMessages(1)[0], r.one.guard()
	wantErr(t, r.one.wrap(g, r.write).deliver(t.Context(), ":"+m, ":"+m), nil)
	g.RequireKey = true
	wantErr(t, r.one.wrap(g, r.write).deliver(t.Context(), ":"+m), idempotency.ErrNoKey)
	r.wantRows(t, 2, ":"+m)

	// Ids are put into the text of a transaction's statements.
	awkward := []string{`'"\?$1@x{table}`, "\x00\xff", "a", "A", "a ", strings.Repeat("long", 100)}
	messages := txMessages(len(awkward))
	g.Key = func(m string) string { return awkward[slices.Index(messages, m)] }
	wantErr(t, r.one.wrap(g, r.write).deliver(t.Context(), slices.Concat(messages, messages)...), nil)
	r.wantRows(t, 1, messages...)
	r.wantRecord(t, idempotency.Record{Done: true}, awkward...)
}

// hook needs a connection of the first worker, so no transaction may be open.
func (r *txRig) hook(ctx context.Context, m string) error {
	ctx, cancel := context.WithTimeout(ctx, hangLimit)
	defer cancel()
	for {
		if _, err := r.one.db.ExecContext(ctx, r.ledger.insert("hook "+m)); err == nil || !strings.Contains(err.Error(), "SQLITE_BUSY") {
			return err // but for a sweep in the background
		}
	}
}

func (r *txRig) duplicateSettingsAreHonoured(t *testing.T) {
	ids, g := txMessages(2), r.one.guard()
	x, y, reused := ids[0]+":x", ids[1]+":y", ids[0]+":y"
	g.Fingerprint, g.OnDuplicate = func(m string) string { return m }, r.hook
	consume := r.one.wrap(g, r.write)
	wantErr(t, consume.deliver(t.Context(), x, y), nil)
	n, err := consume(t.Context(), []string{y, x, reused})
	wantErr(t, err, idempotency.ErrIDReused)
	wantEqual(t, "finished", n, 2)
	r.wantRows(t, 1, x, y, "hook "+x, "hook "+y)
	r.wantRows(t, 0, reused)
}

func (r *txRig) attemptsAreHonoured(t *testing.T) {
	messages, g := txMessages(3), r.one.guard()
	spent, panics, poison := messages[0], messages[1], messages[2]
	fail := func(m string, err error) error {
		return r.one.wrap(g, r.writeThen(func(*txCall) error { return err })).deliver(t.Context(), m)
	}
	g.MaxAttempts = 2
	wantErr(t, fail(spent, idempotency.ErrTransient), idempotency.ErrTransient)
	for _, want := range []error{errDeclined, errDeclined, idempotency.ErrExhausted} {
		wantErr(t, fail(spent, errDeclined), want)
	}
	g.DeadLetter = func(ctx context.Context, m string, _ error) error { return r.hook(ctx, m) }
	wantErr(t, fail(spent, nil), nil)
	wantErr(t, fail(poison, idempotency.ErrPoison), nil)
	wantErr(t, fail(panics, errDeclined), errDeclined)
	wantErr(t, r.one.wrap(g, r.writeThen(func(*txCall) error { panic(errDeclined) })).deliver(t.Context(), panics), nil)
	r.wantRows(t, 1, "hook "+spent, "hook "+panics, "hook "+poison)
	r.wantRows(t, 0, messages...)
	r.deliver(t, messages...) // a redrive
	r.wantRows(t, 1, messages...)
}

func (r *txRig) waitIsHonoured(t *testing.T) {
	const pause = 30 * time.Millisecond
	var ran, waited idempotency.Event
	var runs atomic.Int64
	m, owner, impatient := txMessages(1)[0], r.one.guard(), r.other.guard()
	owner.Observe = func(_ context.Context, e idempotency.Event) { ran = e }
	impatient.Observe = func(_ context.Context, e idempotency.Event) { waited = e }
	wantErr(t, r.one.wrap(owner, r.writeThen(func(*txCall) error {
		r.wantRecord(t, idempotency.Record{Running: true}, m)
		for _, impatient.Wait = range []time.Duration{-1, pause} {
			err := r.other.wrap(impatient, func(*txCall) error { runs.Add(1); return nil }).deliver(t.Context(), m)
			wantErr(t, err, idempotency.ErrInFlight)
		}
		return nil
	})).deliver(t.Context(), m), nil)
	wantEqual(t, "runs of the copies", runs.Load(), 0)
	if waited.Outcome != idempotency.InFlight || waited.InHandler != 0 || ran.Outcome != idempotency.Ran || ran.InHandler < pause || ran.InStore <= 0 {
		t.Errorf("the owner's event is %+v, and the copy's %+v", ran, waited)
	}
}
