package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log"
	"strconv"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/idempotency/idempotency"
)

type order struct {
	ID    string `json:"id"`
	Cents int64  `json:"cents"`

	record    *kgo.Record
	malformed error
}

// decode gives a malformed record no ID, so that the guard refuses it.
func decode(r *kgo.Record) order {
	o := order{record: r}
	if err := json.Unmarshal(r.Value, &o); err != nil {
		return order{record: r, malformed: err}
	}
	return o
}

// insert is the handler. It gets the orders that are not duplicates.
func insert(ctx context.Context, tx pgx.Tx, orders []order) error {
	// A lock timeout is retried and not counted, whereas a missed deadline is an attempt.
	if _, err := tx.Exec(ctx, "SET LOCAL lock_timeout = '5s'"); err != nil {
		return err
	}
	var batch pgx.Batch
	for _, o := range orders {
		batch.Queue("INSERT INTO orders (id, cents) VALUES ($1, $2)", o.ID, o.Cents)
	}
	return blame(tx.SendBatch(ctx, &batch).Close())
}

// blame says whose fault an error is, where its SQLSTATE class tells.
func blame(err error) error {
	if pgErr, ok := errors.AsType[*pgconn.PgError](err); ok {
		switch pgErr.Code[:2] {
		case "22", "23": // a bad value, or a broken constraint
			return fmt.Errorf("%w: %w", idempotency.ErrPoison, err)
		case "42", "53": // a missing table, column or right, or a full disk
			return fmt.Errorf("%w: %w", idempotency.ErrTransient, err)
		}
	}
	return err
}

// parkIn returns a function that keeps an order's record in parked_records.
func parkIn(pool *pgxpool.Pool) func(context.Context, order, error) error {
	return func(ctx context.Context, o order, cause error) error {
		// A text column takes no NUL or invalid UTF-8, so the reason is quoted.
		r, reason := o.record, strconv.Quote(errors.Join(cause, o.malformed).Error())
		_, err := pool.Exec(ctx, `INSERT INTO parked_records
			(topic, kafka_partition, kafka_offset, produced_ms, key, value, headers, error)
			VALUES ($1, $2, $3, $4, $5, $6, $7, $8) ON CONFLICT DO NOTHING`,
			r.Topic, r.Partition, r.Offset, r.Timestamp.UnixMilli(), r.Key, r.Value, r.Headers, reason)
		if err == nil {
			log.Printf("partition %d: parked offset %d: %s", r.Partition, r.Offset, reason)
		}
		return err
	}
}
