package orm

import (
	"context"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/jackc/pgx/v5/stdlib"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/sqlstore"
)

// OpenPgx returns a pool, and a store on the same connections.
func OpenPgx(ctx context.Context, dsn string) (*pgxpool.Pool, *sqlstore.Store, error) {
	config, err := pgxpool.ParseConfig(dsn)
	if err != nil {
		return nil, nil, err
	}
	config.MaxConns = 16
	pool, err := pgxpool.NewWithConfig(ctx, config)
	if err != nil {
		return nil, nil, err
	}
	store, err := sqlstore.New(ctx, stdlib.OpenDBFromPool(pool), sqlstore.Postgres, "billing", nil)
	if err != nil {
		pool.Close()
		return nil, nil, err
	}
	return pool, store, nil
}

// WithSqlc writes through generated queries.
func WithSqlc(pool *pgxpool.Pool, store *sqlstore.Store, queries *Queries) Handler {
	guard := idempotency.Guard[Payment]{Store: store, Key: paymentID}
	handler := sqlstore.WrapIn(guard, sqlstore.Pgx(pool),
		func(ctx context.Context, tx pgx.Tx, p Payment) error {
			return queries.WithTx(tx).CreatePayment(ctx, p)
		})
	return handler
}

// WithPgxBatches writes a whole batch in one transaction and one round trip.
func WithPgxBatches(pool *pgxpool.Pool, store *sqlstore.Store) BatchHandler {
	guard := idempotency.Guard[Payment]{Store: store, Key: paymentID}
	handler := sqlstore.WrapBatchIn(guard, sqlstore.Pgx(pool),
		func(ctx context.Context, tx pgx.Tx, payments []Payment) error {
			var batch pgx.Batch
			for _, p := range payments {
				batch.Queue("INSERT INTO payments (id, cents) VALUES ($1, $2)", p.ID, p.Cents)
			}
			return tx.SendBatch(ctx, &batch).Close()
		})
	return handler
}
