package sqlstore

import (
	"context"
	"database/sql"
	"net"
	"reflect"
)

// Pgx adapts a *pgxpool.Pool. Give the store the same pool, through pgx's
// stdlib.OpenDBFromPool. The type parameters, which Go infers, spare this module
// the import.
func Pgx[P interface {
	Begin(context.Context) (T, error)
}, T interface {
	pgxTx[R]
	Conn() C
}, R interface{ RowsAffected() int64 }, C interface{ PgConn() G }, G interface{ Conn() net.Conn }](pool P) Transactor[T] {
	if v := reflect.ValueOf(pool); !v.IsValid() || v.Kind() == reflect.Pointer && v.IsNil() {
		panic("sqlstore: the pool is nil; pass the result of pgxpool.New")
	} else if _, ok := any(pool).(T); ok {
		panic("sqlstore: Pgx got a transaction, inside which nothing really commits; pass the pool")
	}
	return pgxPool[T, R]{pool.Begin, func(tx T) net.Conn { return tx.Conn().PgConn().Conn() }}
}

type pgxTx[R any] interface {
	Exec(context.Context, string, ...any) (R, error)
	Commit(context.Context) error
	Rollback(context.Context) error
}

type pgxPool[T pgxTx[R], R interface{ RowsAffected() int64 }] struct {
	begin  func(context.Context) (T, error)
	socket func(T) net.Conn
}

// A watcher is a Transactor whose driver does not end a transaction with its context.
type watcher[T any] interface {
	// watch does that, until stop is called.
	watch(ctx context.Context, tx T) (stop func() bool)
}

// The socket is the only part of a pgx.Tx that is safe to touch while a handler has it.
func (p pgxPool[T, R]) watch(ctx context.Context, tx T) (stop func() bool) {
	socket := p.socket(tx)
	return context.AfterFunc(ctx, func() { _ = socket.Close() })
}

func (p pgxPool[T, R]) Begin(ctx context.Context, opts *sql.TxOptions) (T, error) {
	tx, err := p.begin(ctx)
	if level := opts.Isolation; err == nil && level != sql.LevelDefault {
		if level == sql.LevelSnapshot {
			level = sql.LevelRepeatableRead
		}
		if _, err = tx.Exec(ctx, "SET TRANSACTION ISOLATION LEVEL "+level.String()); err != nil {
			_ = tx.Rollback(ctx)
		}
	}
	return tx, err
}

func (pgxPool[T, R]) Exec(ctx context.Context, tx T, query string) (int64, error) {
	result, err := tx.Exec(ctx, query)
	return result.RowsAffected(), err
}

func (pgxPool[T, R]) Commit(ctx context.Context, tx T) error   { return tx.Commit(ctx) }
func (pgxPool[T, R]) Rollback(ctx context.Context, tx T) error { return tx.Rollback(ctx) }

// ownDB is the Transactor of the store's own pool.
type ownDB struct{ table *table }

type ownTx struct {
	*sql.Tx
	conn    *sql.Conn
	unwatch func()
}

func onOwnTx[M any](handler func(context.Context, *sql.Tx, M) error) func(context.Context, ownTx, M) error {
	return func(ctx context.Context, tx ownTx, m M) error { return handler(ctx, tx.Tx, m) }
}

func (o ownDB) Begin(ctx context.Context, opts *sql.TxOptions) (tx ownTx, err error) {
	if tx.conn, err = o.table.db.Conn(ctx); err != nil {
		return tx, err
	}
	tx.unwatch = watch(ctx, tx.conn)
	if o.table.dialect.embedded { // with no busy timeout, any reader could make the commit fail
		var timeout int
		if err = tx.conn.QueryRowContext(ctx, "PRAGMA busy_timeout").Scan(&timeout); err == nil && timeout == 0 {
			_, err = tx.conn.ExecContext(ctx, "PRAGMA busy_timeout = 5000")
		}
	}
	if err == nil {
		tx.Tx, err = tx.conn.BeginTx(ctx, opts)
	}
	if err != nil {
		tx.unwatch()
		_ = tx.conn.Close()
	}
	return tx, err
}

func (ownDB) Exec(ctx context.Context, tx ownTx, query string) (int64, error) {
	return affected(tx.ExecContext(ctx, query))
}

func (ownDB) Commit(_ context.Context, tx ownTx) error   { return tx.release(tx.Commit()) }
func (ownDB) Rollback(_ context.Context, tx ownTx) error { return tx.release(tx.Rollback()) }

// release keeps the connection out of the pool unless its transaction ended well. Some
// drivers leave one open after a failed commit, and the next delivery on that
// connection would read its record as done.
func (tx ownTx) release(err error) error {
	if tx.unwatch(); err != nil {
		discard(tx.conn)
	}
	_ = tx.conn.Close()
	return err
}
