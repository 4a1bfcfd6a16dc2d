package orm

import (
	"context"
	"database/sql"

	"gorm.io/gorm"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/sqlstore"
)

type gormTransactor struct{ db *gorm.DB }

func (g gormTransactor) Begin(ctx context.Context, opts *sql.TxOptions) (*gorm.DB, error) {
	tx := g.db.WithContext(ctx).Begin(opts)
	return tx, tx.Error
}

func (gormTransactor) Exec(ctx context.Context, tx *gorm.DB, query string) (int64, error) {
	conn := tx.Statement.ConnPool
	if prepared, ok := conn.(*gorm.PreparedStmtTX); ok {
		conn = prepared.Tx // the store's SQL must not be prepared
	}
	result, err := conn.ExecContext(ctx, query)
	if err != nil {
		return 0, err
	}
	return result.RowsAffected()
}

func (gormTransactor) Commit(_ context.Context, tx *gorm.DB) error   { return tx.Commit().Error }
func (gormTransactor) Rollback(_ context.Context, tx *gorm.DB) error { return tx.Rollback().Error }

// WithGORM gives the handler a *gorm.DB.
func WithGORM(ctx context.Context, db *gorm.DB) (Handler, error) {
	pool, err := db.DB()
	if err != nil {
		return nil, err
	}
	pool.SetMaxOpenConns(16)
	pool.SetMaxIdleConns(16)
	store, err := sqlstore.New(ctx, pool, sqlstore.Postgres, "billing", nil)
	if err != nil {
		return nil, err
	}
	guard := idempotency.Guard[Payment]{Store: store, Key: paymentID}
	handler := sqlstore.WrapIn(guard, gormTransactor{db},
		func(ctx context.Context, tx *gorm.DB, p Payment) error {
			return tx.WithContext(ctx).Create(&p).Error
		})
	return handler, nil
}
