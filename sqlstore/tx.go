package sqlstore

import (
	"context"
	"database/sql"
	"fmt"
	"reflect"

	"github.com/idempotency/idempotency"
)

// A Transactor lets a handler have a transaction of type T, such as a pgx.Tx or a
// *gorm.DB, on the store's own database. See [Pgx] for one that is ready made.
type Transactor[T any] interface {
	// Begin starts a transaction with opts.Isolation. Its context lasts as long as
	// the transaction.
	Begin(ctx context.Context, opts *sql.TxOptions) (T, error)

	// Exec runs SQL that has no parameters, and returns the number of rows affected.
	Exec(ctx context.Context, tx T, query string) (int64, error)

	// Commit and Rollback end the transaction, and return the driver's error.
	Commit(ctx context.Context, tx T) error
	Rollback(ctx context.Context, tx T) error
}

// WrapIn is [idempotency.Guard.Wrap] for a handler that writes to the store's own
// database. The record commits in the handler's transaction, so those writes
// happen exactly once, whatever crashes or stalls. Other effects, such as an HTTP
// call, can still happen twice.
//
// A delivery returns nil for a run only after a confirmed commit. An error or panic
// rolls back. A deadlock, a serialization failure or a wait for a connection is not
// counted, and is tried again within the guard's Wait; so is one lost connection.
// A handler that commits or rolls back by itself, as DDL does on MySQL, gets
// [idempotency.ErrPoison]. Hooks run outside the transaction. A message with no key
// gets a transaction too, and runs every time.
//
// WrapIn panics unless guard.Store is a [*Store], or a type that embeds one.
func WrapIn[M, T any](guard idempotency.Guard[M], transactor Transactor[T], handler func(context.Context, T, M) error) func(context.Context, M) error {
	return wrapOne(guard, transactor, handler, handler)
}

// WrapBatchIn is [WrapIn] for a handler of many messages at a time, which is all or
// nothing. It gets those that are not duplicates, in order, in a slice of its own.
//
// The wrapped handler returns as that of [idempotency.Guard.WrapBatch] does. When a
// call fails it is halved, within the same delivery, until the messages before the
// bad one have committed. The position returned is that of the message that failed
// alone, and only that one is charged. After [idempotency.ErrTransient] nothing is
// halved or charged.
func WrapBatchIn[M, T any](guard idempotency.Guard[M], transactor Transactor[T], handler func(context.Context, T, []M) error) func(context.Context, []M) (int, error) {
	return wrapMany(guard, transactor, handler, handler)
}

// WrapTx is [WrapIn] on the store's own [*sql.DB].
func WrapTx[M any](guard idempotency.Guard[M], handler func(context.Context, *sql.Tx, M) error) func(context.Context, M) error {
	return wrapOne(guard, ownDB{storeOf(guard.Store).table}, handler, onOwnTx(handler))
}

// WrapBatchTx is [WrapBatchIn] on the store's own [*sql.DB].
func WrapBatchTx[M any](guard idempotency.Guard[M], handler func(context.Context, *sql.Tx, []M) error) func(context.Context, []M) (int, error) {
	return wrapMany(guard, ownDB{storeOf(guard.Store).table}, handler, onOwnTx(handler))
}

func wrapOne[M, T any](guard idempotency.Guard[M], transactor Transactor[T], named any, handler func(context.Context, T, M) error) func(context.Context, M) error {
	t := newTransactions(guard.Store, transactor, named)
	guard.Store = t
	return guard.Wrap(func(ctx context.Context, m M) error { return handler(ctx, t.current(ctx), m) })
}

func wrapMany[M, T any](guard idempotency.Guard[M], transactor Transactor[T], named any, handler func(context.Context, T, []M) error) func(context.Context, []M) (int, error) {
	t := newTransactions(guard.Store, transactor, named)
	guard.Store = t
	return guard.WrapBatch(func(ctx context.Context, ms []M) (int, error) { return len(ms), handler(ctx, t.current(ctx), ms) })
}

func newTransactions[T any](store idempotency.Store, transactor Transactor[T], handler any) *transactions[T] {
	t := &transactions[T]{store: storeOf(store), transactor: transactor, handler: handler}
	if t.Claimer, _ = store.(idempotency.Claimer); t.Claimer == nil {
		panic(fmt.Sprintf("sqlstore: %T embeds a *Store and is not a Claimer; give its Claim, Renew and Finish their signatures in idempotency.Claimer", store))
	} else if transactor == nil {
		panic("sqlstore: the transactor is nil; pass one, such as Pgx(pool)")
	} else if reflect.ValueOf(handler).IsNil() {
		panic("sqlstore: the handler is nil; pass the function that handles a message")
	}
	return t
}

// self is promoted to a decorator that embeds the store.
func (s *Store) self() *Store { return s }

func storeOf(store idempotency.Store) *Store {
	if s, ok := store.(interface{ self() *Store }); ok && s.self() != nil {
		return s.self()
	}
	panic(fmt.Sprintf("sqlstore: a transaction needs a Guard whose Store comes from sqlstore.New, or embeds such a *sqlstore.Store, and has %T", store))
}
