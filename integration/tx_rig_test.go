package integration

import (
	"context"
	"crypto/rand"
	"database/sql"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/jackc/pgx/v5/stdlib"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/integration/internal/servers"
	"github.com/idempotency/idempotency/sqlstore"
)

// A txWrapper is one of the four. WrapIn and WrapBatchIn get Pgx where the driver is
// pgx, and a plainTransactor elsewhere.
type txWrapper struct {
	name      string
	in, batch bool
}

var txWrappers = []txWrapper{{"WrapTx", false, false}, {"WrapBatchTx", false, true}, {"WrapIn", true, false}, {"WrapBatchIn", true, true}}

// A plainTransactor does what the adapter of an ORM does.
type plainTransactor struct{ db *sql.DB }

func (p plainTransactor) Begin(ctx context.Context, opts *sql.TxOptions) (*sql.Tx, error) {
	return p.db.BeginTx(ctx, opts)
}

func (plainTransactor) Exec(ctx context.Context, tx *sql.Tx, query string) (int64, error) {
	result, err := tx.ExecContext(ctx, query)
	if err != nil {
		return 0, err
	}
	return result.RowsAffected()
}

func (plainTransactor) Commit(_ context.Context, tx *sql.Tx) error   { return tx.Commit() }
func (plainTransactor) Rollback(_ context.Context, tx *sql.Tx) error { return tx.Rollback() }

// A txCall is one call of a handler, under any wrapper.
type txCall struct {
	ctx              context.Context
	messages         []string
	exec             func(query string, args ...any) error
	scan             func(query string, value any) error
	commit, rollback func() error
}

func sqlCall(ctx context.Context, tx *sql.Tx, messages []string) *txCall {
	c := &txCall{ctx: ctx, messages: messages, commit: tx.Commit, rollback: tx.Rollback}
	c.exec = func(query string, args ...any) error { _, err := tx.ExecContext(c.ctx, query, args...); return err }
	c.scan = func(query string, value any) error { return tx.QueryRowContext(c.ctx, query).Scan(value) }
	return c
}

func pgxCall(ctx context.Context, tx pgx.Tx, messages []string) *txCall {
	c := &txCall{ctx: ctx, messages: messages}
	c.exec = func(query string, args ...any) error { _, err := tx.Exec(c.ctx, query, args...); return err }
	c.scan = func(query string, value any) error { return tx.QueryRow(c.ctx, query).Scan(value) }
	c.commit, c.rollback = func() error { return tx.Commit(c.ctx) }, func() error { return tx.Rollback(c.ctx) }
	return c
}

type txHandler func(*txCall) error

// A txConsumer returns how many leading messages it finished.
type txConsumer func(context.Context, []string) (int, error)

func (c txConsumer) deliver(ctx context.Context, messages ...string) error {
	_, err := c(ctx, messages)
	return err
}

// A txDatabase is a backend's server. On SQLite there is none, and each rig has a file.
type txDatabase struct {
	backend
	server *servers.Server
	second func() txDatabase // starts another server, once
}

// startTxDatabase spares the disk, as none of these tests crashes a server.
func startTxDatabase(t *testing.T, b backend) txDatabase {
	started, _ := b.start(t, map[sqlstore.Dialect][]string{
		sqlstore.Postgres: {"fsync=off", "deadlock_timeout=100ms"},
		sqlstore.MySQL:    {"--innodb-flush-log-at-trx-commit=0", "--skip-log-bin", "--max-connections=500"},
	}[b.dialect]...)
	return txDatabase{b, append(started, nil)[0], sync.OnceValue(func() txDatabase { return startTxDatabase(t, b) })}
}

// A txRig is one consumer, with tables of its own.
type txRig struct {
	txDatabase
	txWrapper
	level    sql.IsolationLevel
	poolSize int

	address, table string
	admin          *sql.DB
	ledger         txLedger
	one, other     *txWorker
}

func (r txRig) open(t *testing.T) *txRig {
	if r.server != nil {
		r.address = r.server.URL
		r.admin = r.openDB(t, r.address)
	} else {
		_, r.address = sqliteFile(t)
		r.address += "?_pragma=foreign_keys(1)&_pragma=synchronous(off)"
		r.admin = r.openDB(t, r.address+"&_pragma=busy_timeout(60000)") // the workers do without
	}
	r.table = "keys_" + strings.ToLower(rand.Text())
	r.ledger = newTxLedger(t, r.admin)
	r.one, r.other = r.worker(t, r.address, r.poolSize), r.worker(t, r.address, r.poolSize)
	return &r
}

// A txWorker has a pool and a store, as one process does.
type txWorker struct {
	txWrapper
	db    *sql.DB
	pool  *pgxpool.Pool // if the wrapper takes Pgx
	store *sqlstore.Store
}

func (r *txRig) worker(t *testing.T, address string, poolSize int) *txWorker {
	t.Helper()
	w, err := &txWorker{txWrapper: r.txWrapper}, error(nil)
	if r.in && r.driver == "pgx" {
		w.pool, err = pgxpool.New(context.Background(), withParams(address, fmt.Sprint("pool_max_conns=", poolSize)))
		noFault(t, err)
		w.db = stdlib.OpenDBFromPool(w.pool)
		t.Cleanup(func() { _ = w.db.Close(); w.pool.Close() })
	} else {
		w.db = r.openDB(t, address)
		w.db.SetMaxOpenConns(poolSize)
		w.db.SetMaxIdleConns(poolSize)
	}
	w.store, err = sqlstore.New(t.Context(), w.db, r.dialect, "billing", &sqlstore.Options{Table: r.table, Isolation: r.level})
	noFault(t, err)
	return w
}

// guard takes a message to be "key" or "key:content". With ":content" it has no key.
func (w *txWorker) guard() idempotency.Guard[string] {
	return idempotency.Guard[string]{Store: w.store, Wait: hangLimit, Key: func(m string) string { return strings.Split(m, ":")[0] }}
}

func (w *txWorker) wrap(g idempotency.Guard[string], h txHandler) txConsumer {
	switch {
	case w.pool != nil:
		return wrapInEither(w.batch, g, sqlstore.Pgx(w.pool), pgxCall, h)
	case w.in:
		return wrapInEither(w.batch, g, plainTransactor{w.db}, sqlCall, h)
	case w.batch:
		return sqlstore.WrapBatchTx(g, func(ctx context.Context, tx *sql.Tx, ms []string) error { return h(sqlCall(ctx, tx, ms)) })
	}
	return oneByOne(sqlstore.WrapTx(g, func(ctx context.Context, tx *sql.Tx, m string) error { return h(sqlCall(ctx, tx, []string{m})) }))
}

func wrapInEither[T any](batch bool, g idempotency.Guard[string], in sqlstore.Transactor[T], call func(context.Context, T, []string) *txCall, h txHandler) txConsumer {
	if batch {
		return sqlstore.WrapBatchIn(g, in, func(ctx context.Context, tx T, ms []string) error { return h(call(ctx, tx, ms)) })
	}
	return oneByOne(sqlstore.WrapIn(g, in, func(ctx context.Context, tx T, m string) error { return h(call(ctx, tx, []string{m})) }))
}

func oneByOne(handle func(context.Context, string) error) txConsumer {
	return func(ctx context.Context, messages []string) (int, error) {
		for i, m := range messages {
			if err := handle(ctx, m); err != nil {
				return i, err
			}
		}
		return len(messages), nil
	}
}

// write is the healthy handler. It gives each message a row.
func (r *txRig) write(c *txCall) error {
	return c.exec(r.ledger.insert(strings.Join(c.messages, "'), ('")))
}

func (r *txRig) writeThen(after txHandler) txHandler {
	return func(c *txCall) error {
		if err := r.write(c); err != nil {
			return err
		}
		return after(c)
	}
}

func declineCall(*txCall) error { return errDeclined }

// deliver gives messages to a healthy consumer on the other worker.
func (r *txRig) deliver(t *testing.T, messages ...string) {
	t.Helper()
	wantErr(t, r.other.wrap(r.other.guard(), r.write).deliver(t.Context(), messages...), nil)
}

func txMessages(n int) []string {
	prefix, messages := rand.Text()[:8], make([]string, n)
	for i := range messages {
		messages[i] = fmt.Sprint(prefix, "-", i)
	}
	return messages
}

// wantRows checks that each of some distinct messages has n rows.
func (r *txRig) wantRows(t *testing.T, n int, messages ...string) {
	t.Helper()
	from := fmt.Sprintf("%s WHERE id IN ('%s')", r.ledger, strings.Join(messages, "', '"))
	all := countRows(t, r.admin, from)
	right := countRows(t, r.admin, fmt.Sprintf("(SELECT id FROM %s GROUP BY id HAVING COUNT(*) = %d) r", from, n))
	if all != n*len(messages) || n > 0 && right != len(messages) {
		t.Errorf("%d messages from %s have %d rows; want %d each", len(messages), messages[0], all, n)
	}
}

func (r *txRig) wantRecord(t *testing.T, want idempotency.Record, ids ...string) {
	t.Helper()
	for _, id := range ids {
		got, err := r.other.store.Lookup(t.Context(), id)
		wantErr(t, err, nil)
		got.Expires = want.Expires
		wantEqual(t, "the record of "+id, got, want)
	}
}

// newTable returns the name of a new table. In columns, %[1]s is that name.
func (r *txRig) newTable(t *testing.T, columns string, rows ...string) string {
	name := "t_" + rand.Text()
	execAll(t, r.admin, fmt.Sprintf("CREATE TABLE %[1]s ("+columns+")", name))
	for _, row := range rows {
		execAll(t, r.admin, "INSERT INTO "+name+" VALUES "+row)
	}
	return name
}

// strict fails the test if a single failure is counted against a message.
func strict(t *testing.T, g idempotency.Guard[string]) idempotency.Guard[string] {
	g.MaxAttempts = 1
	g.DeadLetter = func(_ context.Context, m string, cause error) error {
		t.Errorf("%s was parked: %v", m, cause)
		return nil
	}
	return g
}

func wantText(t *testing.T, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Errorf("got the error %v, want one with %q", err, text)
	}
}

// A txCheck applies to the rigs for which all its conditions hold.
type txCheck struct {
	name string
	run  func(*txRig, *testing.T)
	only []func(*txRig) bool
}

func txCheckOf(name string, run func(*txRig, *testing.T), only ...func(*txRig) bool) txCheck {
	return txCheck{name, run, only}
}

func (c txCheck) appliesTo(r *txRig) bool {
	return !slices.ContainsFunc(c.only, func(holds func(*txRig) bool) bool { return !holds(r) })
}

func (r *txRig) batches() bool    { return r.batch }
func (r *txRig) adapts() bool     { return r.in }
func (r *txRig) hasServer() bool  { return r.server != nil }
func (r *txRig) onMySQL() bool    { return r.dialect == sqlstore.MySQL }
func (r *txRig) onPostgres() bool { return r.dialect == sqlstore.Postgres }

// runTogether runs some subtests at a time. They mostly sleep, and t.Parallel would
// allow only one for each core.
func runTogether(t *testing.T, most int, tests map[string]func(*testing.T)) {
	var wg sync.WaitGroup
	room := make(chan struct{}, most)
	for _, name := range slices.Sorted(maps.Keys(tests)) {
		room <- struct{}{}
		wg.Go(func() {
			defer func() { <-room }()
			t.Run(name, tests[name])
		})
	}
	wg.Wait()
}
