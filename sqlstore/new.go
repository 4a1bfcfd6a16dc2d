package sqlstore

import (
	"cmp"
	"context"
	"crypto/rand"
	"database/sql"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/backoff"
	"github.com/idempotency/idempotency/internal/setup"
)

// New returns the record of the consumer that namespace names, in letters,
// digits, '.', '_' and '-'. It creates the table if there is none, then writes
// and removes test records, so that a wrong set-up fails here. Many processes
// may call it at once. opts may be nil.
func New(ctx context.Context, db *sql.DB, dialect Dialect, namespace string, opts *Options) (*Store, error) {
	if db == nil {
		return nil, wrap(errors.New("the database is nil; pass the result of sql.Open"))
	}
	opts = cmp.Or(opts, &Options{})
	retention, err := setup.Check(namespace, opts.TTL)
	if err != nil {
		return nil, wrap(err)
	}
	t, err := newTable(dialect, opts.Table)
	if err != nil {
		return nil, wrap(err)
	}
	t.db, t.isolation = db, opts.Isolation
	if err := t.connect(ctx); err != nil {
		return nil, wrap(fmt.Errorf("connecting: %w", err))
	}
	test, name := t.store(namespace, setup.ProbeRetention), cmp.Or(opts.Table, defaultTable)
	if err := test.prepare(ctx, !opts.SkipCreate); causeOf(err) == pooled {
		return nil, wrap(err)
	} else if err != nil {
		return nil, wrap(fmt.Errorf("the table %s is not usable (check its name, its columns against Schema, the dialect and the server's version): %w", name, err))
	}
	if err := t.checkSession(ctx); err != nil {
		return nil, wrap(err)
	}
	// No write waits for a lock, so a passing one of another worker's can fail a test.
	for patience := (backoff.Timer{Limit: time.Second}); ; {
		if err = setup.Probe(ctx, "sqlstore", test); err == nil {
			err = test.probe(ctx)
		}
		if err == nil || !patience.Sleep(ctx) {
			break
		}
	}
	if err != nil {
		return nil, fmt.Errorf("%w (while testing the table %s)", err, name)
	}
	t.sweeper.start(retention)
	return t.store(namespace, retention), nil
}

func (t *table) connect(ctx context.Context) error {
	err := t.run(ctx, func(ctx context.Context, conn *sql.Conn) error { return conn.PingContext(ctx) })
	if t.room(); err != nil || t.dialect != &postgres {
		return err
	}
	// Only pgx takes such an argument, and only if it prepares statements. An old pooler
	// shows itself when a second connection prepares the same one.
	for range min(t.room(), 2) {
		limit := time.Minute
		if t.pgx {
			limit = time.Second // the pool may have no other
		}
		ctx, cancel := context.WithTimeout(ctx, limit)
		defer cancel()
		conn, err := t.db.Conn(ctx)
		if err != nil {
			break
		}
		defer conn.Close()
		if _, err = conn.ExecContext(ctx, "SELECT $1::json", struct{}{}); causeOf(err) == pooled {
			return err
		} else if t.pgx = t.pgx || err == nil; !t.pgx {
			break
		}
	}
	return nil
}

// texts returns the first column of a query's rows.
func (t *table) texts(ctx context.Context, text string) ([]string, error) {
	return query(ctx, t, stmt(text), func(s *string) []any { return []any{s} })
}

// prepare looks before it creates: DDL needs more rights, and can wait behind
// every open transaction even if it has nothing to do.
func (s *Store) prepare(ctx context.Context, create bool) error {
	// A server too old for SKIP LOCKED would otherwise fail only at the first retry.
	look := func() error { return s.read(ctx, requests(make([]idempotency.Claim, 1)), "{skip locked}") }
	if err := look(); err == nil || !create {
		return err
	}
	if _, err := s.texts(ctx, "SELECT {now}"); err != nil {
		return err // the wrong dialect, which must not leave a table behind
	}
	createErr := s.run(ctx, s.create)
	if err := look(); err != nil { // if all is well, creating only lost a race
		return errors.Join(createErr, err)
	}
	return nil
}

func (t *table) create(ctx context.Context, conn *sql.Conn) error {
	tx, err := conn.BeginTx(ctx, nil)
	if err != nil {
		return err
	}
	defer tx.Rollback()
	for _, text := range t.dialect.schema {
		if _, err := tx.ExecContext(ctx, t.words.Replace(text)); err != nil {
			return err
		}
	}
	return tx.Commit()
}

// checkSession refuses the set-ups that a test record would pass. It also names the
// table in full, since a handler may switch to another schema.
func (t *table) checkSession(ctx context.Context) error {
	d, schema := t.dialect, t.schema
	if d.settings != "" {
		bad, err := query(ctx, t, stmt(d.settings), func(s *[2]string) []any { return []any{&s[0], &s[1]} })
		if err != nil {
			return err
		} else if len(bad) > 0 {
			return fmt.Errorf("the store cannot work with %s = %s; set another value in the DSN", bad[0][0], bad[0][1])
		}
	}
	if d.embedded && t.db.Stats().MaxOpenConnections != 1 {
		if files, err := t.texts(ctx, "SELECT file FROM pragma_database_list WHERE name = 'main' AND file <> ''"); len(files) == 0 {
			return cmp.Or(err, errors.New("each connection to an in-memory database gets its own; use a file, or SetMaxOpenConns(1) in a test"))
		}
	}
	if schema == "" {
		names, err := t.texts(ctx, d.home)
		if err != nil {
			return err
		}
		schema = strings.Join(names, "")
	}
	if d.variant != "" {
		if found, err := t.texts(ctx, d.variant); err != nil {
			return err
		} else if len(found) > 0 {
			d = d.next
		}
	}
	t.speak(d, schema)
	return nil
}

// probe takes the steps that setup.Probe does not: a transaction that rolls back, a
// release, and the same id in another namespace and another case.
func (s *Store) probe(ctx context.Context) (err error) {
	claims := []idempotency.Claim{{ID: "A" + rand.Text(), Token: 1}}
	id, other := claims[0].ID, s.store(heartbeats, s.retention)
	if err := cmp.Or(s.Claim(ctx, claims, time.Minute), claims[0].Err); err != nil {
		return err
	}
	defer func() {
		err = cmp.Or(err, s.Finish(ctx, claims), claims[0].Err, s.Forget(ctx, id), other.Forget(ctx, id))
	}()
	if err := (&transactions[ownTx]{store: s, transactor: ownDB{s.table}}).rehearse(ctx, requests(claims)); err != nil {
		return wrap(err)
	}
	if done, err := s.Seen(ctx, id); err != nil || done {
		return cmp.Or(err, wrap(errors.New("a record outlasted its transaction's rollback; on MySQL, use the InnoDB engine")))
	}
	rememberErr := other.Remember(ctx, id)
	here, hereErr := s.Seen(ctx, id)
	_, caseErr := other.Seen(ctx, strings.ToLower(id))
	if here {
		return wrap(errInexact)
	}
	return cmp.Or(rememberErr, hereErr, caseErr)
}
