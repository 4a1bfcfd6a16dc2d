package sqlstore

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"time"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/handoff"
	"github.com/idempotency/idempotency/internal/short"
)

// WrapTx is [idempotency.Guard.Wrap] for a handler that writes to the store's own
// database. The record commits in the handler's transaction, so those writes
// happen exactly once, whatever crashes. Other effects, such as an HTTP call,
// can still happen twice.
//
// The handler must do all its database work through tx, return any error that it
// gets, and neither commit nor roll back. An error or panic rolls back, and a
// failed commit counts as the handler's failure. Hooks run outside the
// transaction. A message with no key gets a transaction, and runs every time.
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
	marks := newMarks(s)
	return guard.Wrap(func(ctx context.Context, m M) error {
		return s.transact(ctx, marks, handoff.From(ctx), func(tx *sql.Tx) error { return handler(ctx, tx, m) })
	})
}

// txClaimer leaves out the steps that the transaction takes care of. Claims are
// made outside it, so that a rollback or crash keeps the count of attempts.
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

// marks are the statements that lock and record a message inside its transaction,
// before and after the handler. Each changes a row only if the claim still owns it.
type marks struct{ first, again string }

func newMarks(s *Store) marks {
	const (
		update = "UPDATE {table} {by key} SET fingerprint = ?"
		owned  = " WHERE id = ? AND namespace = ? AND token = ? AND format = 1 AND state = "
	)
	done := fmt.Sprintf(", state = 'done', tally = 0, held_until = {now} + %d, purge_at = {max}(purge_at, {now} + %[1]d)", s.retention)
	if s.dialect == MySQL {
		// DDL, even TRUNCATE, commits implicitly, so the row must not say done
		// before the handler has succeeded. A claim's fingerprint is NULL, which
		// lets the second mark see whether the first still stands.
		return marks{
			first: s.expand(update + owned + "'open'"),
			again: s.expand(update + done + ", token = 0" + owned + "'open' AND fingerprint IS NOT NULL"),
		}
	}
	return marks{
		first: s.expand(update + done + owned + "'open'"),
		again: s.expand(update + done + ", token = 0" + owned + "'done'"),
	}
}

// stepTimeout bounds beginning and committing, and how long a transaction
// outlives the caller's context.
const stepTimeout = 15 * time.Second

var errNotOwner = errors.New("the transaction does not hold the message's record")

func (s *Store) transact(ctx context.Context, marks marks, claim handoff.Claim, work func(*sql.Tx) error) error {
	conn, err := s.db.Conn(ctx)
	if err != nil {
		return handoff.StoreError{Err: wrap(err)}
	}
	defer conn.Close()

	// Work that succeeds as the caller's context ends must still commit.
	txCtx, cancel := context.WithCancel(context.WithoutCancel(ctx))
	defer cancel()
	watchdog := time.AfterFunc(stepTimeout, cancel)
	defer watchdog.Stop()

	tx, err := s.begin(txCtx, conn)
	if err != nil {
		return handoff.StoreError{Err: wrap(err)}
	}
	defer func() {
		watchdog.Reset(stepTimeout)
		_ = tx.Rollback() // after a commit it does nothing; if it fails, the connection is gone
	}()
	mark := func(text string) error {
		if claim.Token == 0 {
			return nil
		}
		n, err := affected(tx.ExecContext(txCtx, text, []byte(claim.Fingerprint), []byte(short.Form(claim.ID)), s.namespace, claim.Token))
		if err == nil && n != 1 {
			err = errNotOwner
		}
		return err
	}
	if err := mark(marks.first); err != nil {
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
	if s.dialect == MySQL || time.Since(start).Milliseconds() > s.retention/1000 {
		err = mark(marks.again)
	}
	if err == nil {
		err = tx.Commit()
	}
	if err != nil {
		return wrap(fmt.Errorf("committing: %w", err))
	}
	return nil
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
