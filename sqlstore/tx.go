package sqlstore

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"fmt"
	"time"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/handoff"
	"github.com/idempotency/idempotency/internal/setup"
	"github.com/idempotency/idempotency/internal/short"
)

// WrapTx is [idempotency.Guard.Wrap] for a handler that writes to the store's own
// database. The record commits in the handler's transaction, so those writes
// happen exactly once, whatever crashes. Other effects, such as an HTTP call,
// can still happen twice.
//
// The handler must do all its database work through tx, return any error that it
// gets, and neither commit nor roll back; on MySQL, DDL commits. An error or
// panic rolls back, and a failed commit counts as the handler's failure. Hooks run
// outside the transaction. A message with no key gets one, and runs every time.
//
// While the transaction is open, its lock holds copies back in place of the
// lease. A frozen worker therefore keeps its message until it thaws or the
// database drops its connection.
//
// WrapTx panics unless guard.Store is a [*Store].
func WrapTx[M any](guard idempotency.Guard[M], handler func(context.Context, *sql.Tx, M) error) func(context.Context, M) error {
	s, _ := guard.Store.(*Store)
	if s == nil {
		panic(fmt.Sprintf("sqlstore: WrapTx needs a Guard whose Store comes from sqlstore.New, and has %T", guard.Store))
	}
	if handler == nil {
		panic("sqlstore: the handler is nil; pass the function that handles a message")
	}
	guard.Store = txClaimer{Store: s}
	t := newTransactor(s, guard.MaxAttempts > 0)
	return guard.Wrap(func(ctx context.Context, m M) error {
		return t.transact(ctx, handoff.From(ctx), func(tx *sql.Tx) error { return handler(ctx, tx, m) })
	})
}

// txClaimer leaves out the steps that the transaction takes care of. Claims are
// made outside it, so that copies can ask without waiting on its lock.
type txClaimer struct {
	*Store
	handoff.Reads
}

func (txClaimer) Renew(_ context.Context, claims []idempotency.Claim, _ time.Duration) error {
	for i := range claims {
		claims[i].State = idempotency.Acquired
	}
	return nil
}

func (c txClaimer) Finish(ctx context.Context, claims []idempotency.Claim) error {
	return c.release(ctx, requests(claims))
}

// A transactor runs handlers in transactions. Each of its statements changes a
// row only if the claim still owns it.
type transactor struct {
	*Store
	countsAttempts bool

	before, after string // lock and record the message, around the handler
	outside       string // set the tally and start a lease, outside the transaction
}

func newTransactor(s *Store, countsAttempts bool) *transactor {
	const (
		update = "UPDATE {table} {by key} SET "
		owned  = " WHERE id = ? AND namespace = ? AND token = ? AND format = 1 AND state = "
	)
	done := fmt.Sprintf("fingerprint = ?, state = 'done', tally = 0, held_until = {now} + %d, purge_at = {max}(purge_at, {now} + %[1]d)", s.retention)
	before, after := update+done+owned+"'open'", update+done+", token = 0"+owned+"'done'"
	outside := update + "tally = ?, " + s.holdFor(0).text + owned + "'open'"
	switch s.dialect {
	case MySQL:
		// DDL, even TRUNCATE, commits implicitly, so the row must not say done
		// before the handler has succeeded. A claim's fingerprint is NULL, which
		// lets the second statement see whether the first still stands.
		before, after = update+"fingerprint = ?"+owned+"'open'", update+done+", token = 0"+owned+"'open' AND fingerprint IS NOT NULL"
	case Postgres:
		outside += " AND " + unsynced
	}
	return &transactor{s, countsAttempts, s.expand(before), s.expand(after), s.expand(outside)}
}

// stepTimeout bounds beginning and committing, and how long a transaction
// outlives the caller's context.
const stepTimeout = 15 * time.Second

var errNotOwner = errors.New("the transaction does not hold the message's record")

func (t *transactor) transact(ctx context.Context, claim handoff.Claim, work func(*sql.Tx) error) error {
	conn, err := t.db.Conn(ctx)
	if err != nil {
		return handoff.StoreError{Err: wrap(err)}
	}
	defer conn.Close()

	// Work that succeeds as the caller's context ends must still commit.
	txCtx, cancel := context.WithCancel(context.WithoutCancel(ctx))
	defer cancel()
	watchdog := time.AfterFunc(stepTimeout, cancel)
	defer watchdog.Stop()

	id, committed := []byte(short.Form(claim.ID)), false
	if t.countsAttempts && claim.Token != 0 {
		lease := setup.Millis(claim.Lease)
		args := []any{claim.Deposit(), lease, lease + t.retention, id, t.namespace, claim.Token}
		if _, err := conn.ExecContext(txCtx, t.outside, args...); err != nil {
			return handoff.StoreError{Err: wrap(err)}
		}
		defer func() {
			if !committed { // the lock is gone, and DeadLetter may need a lease; it can do without
				_, _ = conn.ExecContext(txCtx, t.outside, args...)
			}
		}()
	}

	tx, err := t.begin(txCtx, conn)
	if err != nil {
		return handoff.StoreError{Err: wrap(err)}
	}
	defer func() {
		if !committed {
			watchdog.Reset(stepTimeout)
			rollBack(conn, tx)
		}
	}()
	mark := func(text string) error {
		if claim.Token == 0 {
			return nil
		}
		n, err := affected(tx.ExecContext(txCtx, text, []byte(claim.Fingerprint), id, t.namespace, claim.Token))
		if err == nil && n != 1 {
			err = errNotOwner
		}
		return err
	}
	if err := mark(t.before); err != nil {
		return handoff.StoreError{Err: wrap(err)}
	}

	watchdog.Stop()
	defer context.AfterFunc(ctx, func() { watchdog.Reset(stepTimeout) })()
	start := time.Now()
	if err := work(tx); err != nil {
		return err
	}
	watchdog.Reset(stepTimeout)
	// Marking again gives a long handler its whole retention. On MySQL it makes
	// the record, and catches a rollback that the handler ignored, after which
	// committing would do nothing and report success.
	if t.dialect == MySQL || time.Since(start).Milliseconds() > t.retention/1000 {
		err = mark(t.after)
	}
	if err == nil {
		err = tx.Commit()
	}
	if committed = err == nil; !committed {
		return wrap(fmt.Errorf("committing: %w", err))
	}
	return nil
}

// rollBack keeps the connection out of the pool unless the rollback itself ends
// tx. Some drivers leave the transaction open after a failed commit, and the
// next delivery on that connection would read its record as done.
func rollBack(conn *sql.Conn, tx *sql.Tx) {
	if tx.Rollback() != nil {
		_ = conn.Raw(func(any) error { return driver.ErrBadConn })
	}
}

func (s *Store) begin(ctx context.Context, conn *sql.Conn) (*sql.Tx, error) {
	if s.dialect == SQLite {
		// With no busy timeout, any reader could make the commit fail.
		var timeout int
		err := conn.QueryRowContext(ctx, "PRAGMA busy_timeout").Scan(&timeout)
		if err == nil && timeout == 0 {
			_, err = conn.ExecContext(ctx, "PRAGMA busy_timeout = 5000")
		}
		if err != nil {
			return nil, err
		}
	}
	return conn.BeginTx(ctx, &sql.TxOptions{Isolation: s.isolation})
}
