package orm

import (
	"context"
	"database/sql"

	"github.com/uptrace/bun"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/sqlstore"
)

// WithBun needs no adapter, since a bun query can run on a *sql.Tx.
func WithBun(ctx context.Context, db *bun.DB) (Handler, error) {
	db.SetMaxOpenConns(16)
	db.SetMaxIdleConns(16)
	store, err := sqlstore.New(ctx, db.DB, sqlstore.Postgres, "billing", nil)
	if err != nil {
		return nil, err
	}
	guard := idempotency.Guard[Payment]{Store: store, Key: paymentID}
	handler := sqlstore.WrapTx(guard, func(ctx context.Context, tx *sql.Tx, p Payment) error {
		_, err := db.NewInsert().Conn(tx).Model(&p).Exec(ctx)
		return err
	})
	return handler, nil
}
