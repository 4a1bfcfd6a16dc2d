// Command kafka writes each order on the Kafka topic "orders" to PostgreSQL once.
package main

import (
	"context"
	"log"
	"os"
	"os/signal"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/jackc/pgx/v5/stdlib"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/sqlstore"
)

const (
	topic   = "orders"
	group   = "billing"
	workers = 8 // partitions that are written at a time
)

func main() {
	if len(os.Args) != 3 {
		log.Fatal("usage: kafka BROKER[,BROKER...] POSTGRES_URL")
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := run(ctx, strings.Split(os.Args[1], ","), os.Args[2])
	if stop(); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, brokers []string, postgresURL string) error {
	config, err := pgxpool.ParseConfig(postgresURL)
	if err != nil {
		return err
	}
	config.MaxConns = workers + 2 // a transaction each, and room to renew leases
	pool, err := pgxpool.NewWithConfig(ctx, config)
	if err != nil {
		return err
	}
	defer pool.Close()
	store, err := sqlstore.New(ctx, stdlib.OpenDBFromPool(pool), sqlstore.Postgres, group, &sqlstore.Options{
		TTL: 30 * 24 * time.Hour, // longer than the topic keeps a record
	})
	if err != nil {
		return err
	}
	guard := idempotency.Guard[order]{
		Store:       store,
		Key:         func(o order) string { return o.ID },
		RequireKey:  true,
		Fingerprint: func(o order) string { return strconv.FormatInt(o.Cents, 10) },
		MaxAttempts: 5,
		Wait:        10 * time.Second, // with two lock timeouts, this must end before the deadline in write
		DeadLetter:  parkIn(pool),
	}
	c := consumer{handle: sqlstore.WrapBatchIn(guard, sqlstore.Pgx(pool), insert), park: guard.DeadLetter}
	return c.consume(ctx, brokers)
}
