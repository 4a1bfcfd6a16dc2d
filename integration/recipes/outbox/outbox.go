// Package outbox stores an order and enqueues the job that sends its receipt, in
// the transaction that records the order's message as done.
package outbox

import (
	"context"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/jackc/pgx/v5/stdlib"
	"github.com/riverqueue/river"
	"github.com/riverqueue/river/riverdriver/riverpgxv5"
	"github.com/riverqueue/river/rivermigrate"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/sqlstore"
)

// An Order is a message from the broker.
type Order struct {
	ID    string
	Cents int64
}

// A Receipt is the job that an order leaves behind.
type Receipt struct {
	OrderID string `json:"order_id"`
}

// Kind names the job to River.
func (Receipt) Kind() string { return "receipt" }

// NewHandler returns the function to call for each delivery.
func NewHandler(guard idempotency.Guard[Order], pool *pgxpool.Pool) (func(context.Context, Order) error, error) {
	jobs, err := river.NewClient(riverpgxv5.New(pool), &river.Config{})
	if err != nil {
		return nil, err
	}
	return sqlstore.WrapIn(guard, sqlstore.Pgx(pool), func(ctx context.Context, tx pgx.Tx, o Order) error {
		if _, err := jobs.InsertTx(ctx, tx, Receipt{OrderID: o.ID}, nil); err != nil {
			return err
		}
		_, err := tx.Exec(ctx, "INSERT INTO orders (id, cents) VALUES ($1, $2)", o.ID, o.Cents)
		return err
	}), nil
}

// Open connects to the database that holds the orders, the jobs and the store.
// The caller closes the pool.
func Open(ctx context.Context, config *pgxpool.Config) (pool *pgxpool.Pool, guard idempotency.Guard[Order], err error) {
	config.MaxConns = 16
	if pool, err = pgxpool.NewWithConfig(ctx, config); err != nil {
		return nil, guard, err
	}
	store, err := sqlstore.New(ctx, stdlib.OpenDBFromPool(pool), sqlstore.Postgres, "orders", nil)
	if err != nil {
		pool.Close()
		return nil, guard, err
	}
	return pool, idempotency.Guard[Order]{Store: store, Key: func(o Order) string { return o.ID }, RequireKey: true}, nil
}

// NewSender returns a River client that calls send for each receipt, once it is
// started. River calls send again after an error or a crash.
func NewSender(pool *pgxpool.Pool, send func(ctx context.Context, orderID string) error) (*river.Client[pgx.Tx], error) {
	workers := river.NewWorkers()
	river.AddWorker(workers, river.WorkFunc(func(ctx context.Context, job *river.Job[Receipt]) error {
		return send(ctx, job.Args.OrderID)
	}))
	return river.NewClient(riverpgxv5.New(pool), &river.Config{
		Queues:  map[string]river.QueueConfig{river.QueueDefault: {MaxWorkers: 4}},
		Workers: workers,
	})
}

// Migrate creates or updates River's tables.
func Migrate(ctx context.Context, pool *pgxpool.Pool) error {
	migrator, err := rivermigrate.New(riverpgxv5.New(pool), nil)
	if err != nil {
		return err
	}
	_, err = migrator.Migrate(ctx, rivermigrate.DirectionUp, nil)
	return err
}
