package orm

import (
	"context"
	"database/sql"

	"github.com/jmoiron/sqlx"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/sqlstore"
)

type sqlxTransactor struct{ db *sqlx.DB }

func (s sqlxTransactor) Begin(ctx context.Context, opts *sql.TxOptions) (*sqlx.Tx, error) {
	return s.db.BeginTxx(ctx, opts)
}

func (sqlxTransactor) Exec(ctx context.Context, tx *sqlx.Tx, query string) (int64, error) {
	result, err := tx.ExecContext(ctx, query)
	if err != nil {
		return 0, err
	}
	return result.RowsAffected()
}

func (sqlxTransactor) Commit(_ context.Context, tx *sqlx.Tx) error   { return tx.Commit() }
func (sqlxTransactor) Rollback(_ context.Context, tx *sqlx.Tx) error { return tx.Rollback() }

// WithSqlx gives the handler a *sqlx.Tx.
func WithSqlx(ctx context.Context, db *sqlx.DB) (Handler, error) {
	db.SetMaxOpenConns(16)
	db.SetMaxIdleConns(16)
	store, err := sqlstore.New(ctx, db.DB, sqlstore.Postgres, "billing", nil)
	if err != nil {
		return nil, err
	}
	guard := idempotency.Guard[Payment]{Store: store, Key: paymentID}
	handler := sqlstore.WrapIn(guard, sqlxTransactor{db},
		func(ctx context.Context, tx *sqlx.Tx, p Payment) error {
			_, err := tx.NamedExecContext(ctx, "INSERT INTO payments (id, cents) VALUES (:id, :cents)", p)
			return err
		})
	return handler, nil
}
