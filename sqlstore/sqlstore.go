// Package sqlstore keeps a consumer's record in PostgreSQL, MySQL, MariaDB or
// SQLite, shared by any number of processes. You bring the driver.
//
//	store, err := sqlstore.New(ctx, db, sqlstore.Postgres, "billing", nil)
//
// If the handler's work is writes to the same database, [WrapTx] makes them
// happen exactly once. Expired rows are removed in the background, in small
// batches, while the store is in use.
package sqlstore

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"math"
	"strings"
	"sync/atomic"
	"time"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/handoff"
	"github.com/idempotency/idempotency/internal/setup"
)

// Options are the settings of a [Store].
type Options struct {
	// TTL is how long a finished id is kept. Zero means 24 hours.
	TTL time.Duration

	// Table holds the records, of any number of namespaces. It may name a
	// schema, as in "app.seen". Empty means "idempotency_keys".
	Table string

	// SkipCreate stops [New] from creating the table; see [Schema].
	SkipCreate bool

	// Isolation is that of [WrapTx]'s transactions. Zero means the database's default.
	Isolation sql.IsolationLevel
}

// A Store is an [idempotency.Claimer] on a SQL database. It needs no closing;
// the database stays the caller's. A pool of one connection is enough.
type Store struct {
	spareConnection
	db        *sql.DB
	dialect   Dialect
	words     *strings.Replacer
	namespace string
	retention int64 // in milliseconds
	isolation sql.IsolationLevel
	postgres  postgresSQL

	opened    time.Time
	nextSweep atomic.Int64 // as a time since opened
}

type spareConnection = handoff.Spare

// hasIdleConnection is false for a pool that closes its spare connections, as the
// default one does past two: opening them again would cost more than waiting.
func (s *Store) hasIdleConnection() bool {
	pool := s.db.Stats()
	return pool.Idle > 0 && pool.MaxIdleClosed == 0
}

// New returns the record of the consumer that namespace names, in letters,
// digits, '.', '_' and '-'. It creates the table if there is none, then writes
// and removes a test record, so that a wrong set-up fails here. Many processes
// may call it at once. opts may be nil.
func New(ctx context.Context, db *sql.DB, dialect Dialect, namespace string, opts *Options) (*Store, error) {
	if db == nil {
		return nil, wrap(errors.New("the database is nil; pass the result of sql.Open"))
	}
	if opts == nil {
		opts = &Options{}
	}
	retention, err := setup.Check(namespace, opts.TTL)
	if err != nil {
		return nil, wrap(err)
	}
	words, err := dialect.replacer(opts.Table)
	if err != nil {
		return nil, wrap(err)
	}
	s := &Store{
		db: db, dialect: dialect, words: words, namespace: namespace, retention: setup.ProbeRetention, isolation: opts.Isolation,
		postgres: newPostgresSQL(words), opened: time.Now(),
	}
	if dialect != SQLite { // which has one writer at a time
		s.spareConnection = s.hasIdleConnection
	}
	if err := contend(ctx, func() error { return db.PingContext(ctx) }); err != nil {
		return nil, wrap(fmt.Errorf("connecting: %w", err))
	}
	table := cmp.Or(opts.Table, defaultTable)
	if err := s.prepare(ctx, !opts.SkipCreate); err != nil {
		return nil, wrap(fmt.Errorf("the table %s is not usable (check its name, its columns against Schema, the dialect and the server's version): %w", table, err))
	}
	if err := s.checkSession(ctx); err != nil {
		return nil, wrap(err)
	}
	s.nextSweep.Store(math.MaxInt64)
	if err := setup.Probe(ctx, "sqlstore", s); err != nil {
		return nil, fmt.Errorf("%w (while testing the table %s)", err, table)
	}
	s.retention = retention
	s.nextSweep.Store(0)
	return s, nil
}

func wrap(err error) error { return setup.Wrap("sqlstore", err) }

// checkSession refuses the set-ups that a test record would pass, but in which
// records never commit, are not shared, or read as done before they commit.
func (s *Store) checkSession(ctx context.Context) error {
	var text string
	switch {
	case s.dialect == MySQL:
		text = "SHOW VARIABLES WHERE Variable_name IN ('autocommit', 'transaction_isolation', 'tx_isolation')"
	case s.dialect == SQLite && s.db.Stats().MaxOpenConnections != 1:
		text = "SELECT 'file', file FROM pragma_database_list WHERE name = 'main'"
	default:
		return nil
	}
	settings, err := query(ctx, s.db, text, nil, func(s *[2]string) []any { return []any{&s[0], &s[1]} })
	for _, setting := range settings {
		switch name, value := setting[0], setting[1]; value {
		case "OFF", "READ-UNCOMMITTED":
			return fmt.Errorf("the store cannot work with %s = %s; set another value in the DSN", name, value)
		case "":
			return errors.New("each connection to an in-memory database gets its own; use a file, or SetMaxOpenConns(1) in a test")
		}
	}
	return err
}

// prepare looks before it creates: DDL needs more rights, and can wait behind
// every open transaction even if it has nothing to do.
func (s *Store) prepare(ctx context.Context, create bool) error {
	// A server too old for SKIP LOCKED would otherwise fail only at the first retry.
	look := func() error { return s.read(ctx, requests(make([]idempotency.Claim, 1)), " {skip locked}") }
	if err := look(); err == nil || !create {
		return err
	}
	if _, err := query(ctx, s.db, s.expand("SELECT {now}"), nil, func(now *int64) []any { return []any{now} }); err != nil {
		return err // the wrong dialect, which must not leave a table behind
	}
	createErr := contend(ctx, func() error { return s.create(ctx) })
	if err := look(); err != nil { // if all is well, creating only lost a race
		return errors.Join(createErr, err)
	}
	return nil
}

func (s *Store) create(ctx context.Context) error {
	tx, err := s.db.BeginTx(ctx, nil)
	if err != nil {
		return err
	}
	defer tx.Rollback()
	for _, text := range schemas[s.dialect] {
		if _, err := tx.ExecContext(ctx, s.expand(text)); err != nil {
			return err
		}
	}
	return tx.Commit()
}

// lookUp returns a request with the id's row.
func (s *Store) lookUp(ctx context.Context, id string) (request, error) {
	rs := requests([]idempotency.Claim{{ID: id}})
	if err := s.read(ctx, rs, ""); err != nil {
		return rs[0], wrap(err)
	}
	return rs[0], rs[0].Err
}

// Seen reports whether the id is done.
func (s *Store) Seen(ctx context.Context, messageID string) (bool, error) {
	r, err := s.lookUp(ctx, messageID)
	return r.done(), err
}

// Remember records the id as done, and starts its TTL afresh if it was.
func (s *Store) Remember(ctx context.Context, messageID string) error {
	s.sweepIfDue()
	return s.Finish(ctx, []idempotency.Claim{{ID: messageID, State: idempotency.Done}})
}

// Forget removes the id's record, unless a claim on it is running.
func (s *Store) Forget(ctx context.Context, messageID string) error {
	r, err := s.lookUp(ctx, messageID)
	if !r.known() || r.row.state == "open" && r.row.heldFor > 0 {
		return err
	}
	rs := []request{r}
	if r.row.state == "open" && r.row.token != 0 { // WrapTx may hold it by a lock
		if err := s.read(ctx, rs, " {skip locked}"); err != nil || rs[0].row == nil {
			return wrap(err)
		}
	}
	_, err = s.exec(ctx, stmt("{delete} FROM {table} {by key}").then(where(s.namespace, rs)).
		then(stmt("AND format = 1 AND state = ? AND (state = 'done' OR held_until <= {now})", r.row.state)))
	return wrap(err)
}
