package sqlstore

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/backoff"
	"github.com/idempotency/idempotency/internal/detach"
	"github.com/idempotency/idempotency/internal/group"
	"github.com/idempotency/idempotency/internal/ledger"
	"github.com/idempotency/idempotency/internal/remote"
	"github.com/idempotency/idempotency/internal/setup"
)

// transactions is the store as a guard sees it under WrapIn: a [remote.Transactor].
//
// Claims are made outside the transaction, which as a rule holds no lock of ours while
// its handler runs. It writes the records last, and commits only if none was done
// already. So however leases lapse, the first commit wins.
type transactions[T any] struct {
	idempotency.Claimer // the user's, which may decorate store
	store               *Store
	transactor          Transactor[T]
	handler             any
}

func (t *transactions[T]) Wrapped() (store, handler any) { return t.Claimer, t.handler }

// current returns the transaction that Transact gave a handler's context.
func (t *transactions[T]) current(ctx context.Context) T { return *ctx.Value(t).(*T) }

// willRecord reports whether ctx is that of a handler whose transaction is to record the id.
func (s *Store) willRecord(ctx context.Context, id string) bool {
	claims, _ := ctx.Value(s).([]remote.Request)
	return slices.ContainsFunc(claims, func(c remote.Request) bool { return c.ID == id })
}

// Renew writes heartbeats. It does not matter to a transaction whether it is still the owner.
func (t *transactions[T]) Renew(ctx context.Context, claims []idempotency.Claim, lease time.Duration) error {
	rs := requests(claims)
	for _, r := range rs {
		r.State = idempotency.Acquired
	}
	_, beats := heartbeatsOf(rs, tokenOf)
	return wrap(t.store.store(heartbeats, setup.Millis(lease)).record(ctx, beats))
}

var (
	errSuperseded = errors.New("another worker has taken over or finished the message")
	errPanicked   = errors.New("the handler panicked")
	errNoAnswer   = fmt.Errorf("no connection was free, or the database did not answer: %w", context.DeadlineExceeded)
	errEnded      = fmt.Errorf("%w: sqlstore: %w; leave commit and rollback to the wrapper, and return at the first error", idempotency.ErrPoison, ledger.ErrTxEnded)
)

// A recordError is a failure of our own statements in the transaction.
type recordError struct{ error }

func (e recordError) Unwrap() error { return e.error }

func trouble(err error) error { return &remote.Trouble{Err: wrap(err)} }

// Transact takes the driver's steps on other goroutines, since some drivers ignore
// their context.
func (t *transactions[T]) Transact(ctx context.Context, want remote.Transaction, handler func(context.Context) error) (err error) {
	claims := make([]idempotency.Claim, len(want.Claims))
	for i, c := range want.Claims {
		claims[i] = idempotency.Claim{ID: c.ID, Token: c.Token, Fingerprint: c.Fingerprint}
	}
	rs := requests(claims)
	timeout := want.Timeout * time.Duration(1+len(rs)/group.MaxItems) // for a step of that many statements

	// The transaction outlives a cancellation, and a deadline by one lease.
	txCtx, cancel := context.WithCancel(context.WithoutCancel(ctx))
	deadline, hasDeadline := ctx.Deadline()
	if hasDeadline {
		defer time.AfterFunc(time.Until(deadline.Add(want.Lease)), cancel).Stop()
	}
	var tx T
	begun := detach.Go(func() (err error) {
		tx, err = t.begin(txCtx, rs, want.Lock)
		return err
	})
	select {
	case err = <-begun:
		if err != nil {
			cancel()
			return err
		}
	case <-ctx.Done():
		err = ctx.Err()
	case <-time.After(timeout):
		err = errNoAnswer
		go t.store.closeIdle()
	}
	if err != nil {
		cancel()
		detach.Go(func() error {
			if <-begun != nil {
				return nil
			}
			return t.transactor.Rollback(txCtx, tx)
		})
		return trouble(err)
	}

	failure := errPanicked
	defer func() {
		limit, interrupted := max(timeout, want.Lease), ctx.Err() != nil
		select {
		case err = <-detach.Go(func() error {
			defer cancel()
			defer time.AfterFunc(limit, cancel).Stop()
			return t.end(txCtx, tx, rs, failure, interrupted)
		}):
		case <-ledger.Overtime(ctx, time.Now()):
			err = cmp.Or(failure, trouble(ledger.ErrOvertime))
		case <-time.After(limit + limit/8):
			err = &remote.Trouble{Err: cmp.Or(failure, wrap(errNoAnswer)), Disconnected: failure != nil}
		}
	}()
	if w, ok := t.transactor.(watcher[T]); ok && hasDeadline {
		defer w.watch(txCtx, tx)()
	}
	failure = handler(context.WithValue(context.WithValue(ctx, t, &tx), t.store, want.Claims))
	return nil
}

// begin takes SQLite's one write lock at once, as a transaction that has read cannot wait for it.
func (t *transactions[T]) begin(ctx context.Context, rs []*request, lock bool) (T, error) {
	tx, err := t.transactor.Begin(ctx, &sql.TxOptions{Isolation: t.store.isolation})
	if err != nil {
		if causeOf(err) == disconnected {
			t.store.closeIdle()
		}
		return tx, trouble(err)
	}
	err = t.execAll(ctx, tx, t.store.dialect.begin)
	if err == nil && len(rs) > 0 && (lock || t.store.dialect.embedded) {
		err = t.changeAll(ctx, tx, rs, (*Store).lock)
	}
	if err != nil {
		return tx, t.rollBack(ctx, tx, rs, recordError{err}, false)
	}
	return tx, nil
}

func (s *Store) inTx(rs []*request, set statement) statement {
	return stmt("UPDATE {table} {by key} SET").then(set).then(stmt("WHERE")).then(these(s.namespace, rs))
}

func (s *Store) lock(rs []*request) statement {
	return s.inTx(rs, stmt("held_until = held_until + 1")).then(stillOwned(rs))
}

// markDone is the usual dialect.commit.
func (s *Store) markDone(rs []*request) statement {
	return s.inTx(rs, stmt(nowDone+", held_until = {now} + ?, purge_at = {max}(purge_at, {now} + ?), fingerprint =", s.retention, s.retention).
		then(perID(rs, func(r *request) []byte { return []byte(r.Fingerprint) }))).then(stmt("AND " + isOpen))
}

func (t *transactions[T]) execAll(ctx context.Context, tx T, statements []string) error {
	for _, text := range statements {
		if _, err := t.transactor.Exec(ctx, tx, text); err != nil {
			return err
		}
	}
	return nil
}

// changeAll goes by parts, as a statement's cost can grow with the square of its ids.
func (t *transactions[T]) changeAll(ctx context.Context, tx T, rs []*request, change func(*Store, []*request) statement) error {
	for part := range slices.Chunk(rs, group.MaxItems) {
		text, _ := t.store.render(change(t.store, part), false)
		if n, err := t.transactor.Exec(ctx, tx, text); err != nil {
			return err
		} else if n != int64(len(part)) {
			return errSuperseded
		}
	}
	return nil
}

// record also proves that the transaction still stands, or it would commit alone.
func (t *transactions[T]) record(ctx context.Context, tx T, rs []*request) (err error) {
	d := t.store.dialect
	if len(rs) == 0 || !d.commitChecks {
		err = t.execAll(ctx, tx, d.standing)
	}
	if len(rs) > 0 && err == nil {
		err = t.changeAll(ctx, tx, rs, d.commit)
	}
	return err
}

// end commits unless the handler has failed. An interrupted one's context had ended.
func (t *transactions[T]) end(ctx context.Context, tx T, rs []*request, failure error, interrupted bool) error {
	if failure != nil {
		return t.rollBack(ctx, tx, rs, failure, interrupted)
	} else if err := t.record(ctx, tx, rs); err != nil {
		return t.rollBack(ctx, tx, rs, recordError{err}, interrupted)
	}
	switch err := t.transactor.Commit(ctx, tx); {
	case err == nil:
		return nil
	case causeOf(err) != 0: // if it did commit, asking again finds the records
		return trouble(fmt.Errorf("committing: %w", err))
	default:
		return wrap(fmt.Errorf("committing: %w", err))
	}
}

// rollBack returns the failure as whatever it turns out to be: the handler's, the
// database's or the set-up's.
func (t *transactions[T]) rollBack(ctx context.Context, tx T, rs []*request, failure error, interrupted bool) error {
	d, why, ours := t.store.dialect, causeOf(failure), errors.As(failure, new(recordError))
	var standing cause
	if why == readOnly {
		_ = t.execAll(ctx, tx, []string{d.hangUp})
		defer t.store.closeIdle()
	} else if errors.Is(failure, errSuperseded) || !ours && t.shouldStand(ctx, tx, why) {
		standing = causeOf(t.execAll(ctx, tx, d.standing))
	}
	after := causeOf(t.transactor.Rollback(ctx, tx))
	if ours {
		failure = wrap(failure)
	}
	switch {
	case ctx.Err() == nil && (standing == ended || after == ended || ours && why == ended):
		return fmt.Errorf("%w: %w", errEnded, failure)
	case why == contended, why == locked, why == readOnly, ours && ctx.Err() != nil:
		return &remote.Trouble{Err: failure}
	case ours && why == aborted: // for which some drivers drop the connection
		return fmt.Errorf("the handler returned nil after a statement had failed, or with its rows or batch still open: %w", failure)
	case !ours && interrupted: // which is how some drivers lose a connection
		return failure
	case standing == disconnected, after == disconnected, ours && why == disconnected:
		return &remote.Trouble{Err: failure, Disconnected: true}
	case !ours && t.reread(ctx, rs) && slices.ContainsFunc(rs, (*request).done): // the handler may have met the winner's rows
		return &remote.Trouble{Err: failure}
	case !ours:
		return failure
	case errors.Is(failure, errSuperseded):
		if !t.reread(ctx, rs) || len(filter(rs, (*request).owned)) < len(rs) {
			return &remote.Trouble{Err: failure}
		}
		failure = errors.New("sqlstore: the claims are not in its table")
	}
	return fmt.Errorf("%w: the transaction was rolled back, as it could not write the record; it must be on the store's own database, with the right to write there: %w",
		idempotency.ErrUnavailable, failure)
}

// shouldStand reports whether the transaction of a handler that failed has ended only if
// the handler ended it, or went on without it. Either way, some of its writes may have committed.
func (t *transactions[T]) shouldStand(ctx context.Context, tx T, why cause) bool {
	d := t.store.dialect
	if d.raiseLastError == "" {
		return why == 0 && !d.errorsAbort
	} else if t.execAll(ctx, tx, d.keepLastError) != nil {
		return false
	}
	last := causeOf(t.execAll(ctx, tx, []string{d.raiseLastError}))
	return last != contended && last != locked && last != ended
}

// reread reports whether it could read the rows of rs, outside the transaction.
func (t *transactions[T]) reread(ctx context.Context, rs []*request) bool {
	for part := range slices.Chunk(rs, group.MaxItems) {
		if t.store.read(ctx, part, "") != nil {
			return false
		}
	}
	return true
}

// rehearse sends the statements of a transaction, and rolls it back.
func (t *transactions[T]) rehearse(ctx context.Context, rs []*request) error {
	for patience := (backoff.Timer{Limit: 10 * time.Second}); ; {
		tx, err := t.begin(ctx, rs, true)
		if err == nil {
			err = errors.Join(t.record(ctx, tx, rs), t.transactor.Rollback(ctx, tx))
		}
		if why := causeOf(err); why != contended && why != disconnected || !patience.Sleep(ctx) {
			return err
		}
	}
}
