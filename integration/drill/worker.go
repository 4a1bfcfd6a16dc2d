package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log"
	"slices"

	"github.com/nats-io/nats.go/jetstream"
	"golang.org/x/sync/errgroup"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/sqlstore"
)

// workerEnv names the strategy of a process that is to be a worker.
const workerEnv = "IDEMPOTENCY_DRILL_WORKER"

// work consumes orders until ctx ends, then finishes those that it has begun.
func work(ctx context.Context, name, siteName, natsURL, postgresURL string) error {
	strategy := strategies[slices.IndexFunc(strategies, func(s strategy) bool { return s.name == name })]
	s, err := connect(ctx, siteName, natsURL, postgresURL, strategy.onPgx)
	if err != nil {
		return err
	}
	defer s.close()
	store, err := sqlstore.New(ctx, s.db.DB, sqlstore.Postgres, durable, nil)
	if err != nil {
		return err
	}
	consumer, err := s.js.Consumer(ctx, s.name, durable)
	if err != nil {
		return err
	}
	handle, size := strategy.wrap(s.db, guard{Store: store, Lease: lease}), 1
	if strategy.batched {
		size = batchSize
	}
	fmt.Println("ready")

	group, ctx := errgroup.WithContext(ctx)
	for range handlers {
		group.Go(func() error {
			for ctx.Err() == nil {
				messages, orders, err := fetch(consumer, size)
				if err == nil {
					err = deliver(context.WithoutCancel(ctx), messages, orders, handle)
				}
				if err != nil {
					return err
				}
			}
			return nil
		})
	}
	return group.Wait()
}

func fetch(consumer jetstream.Consumer, size int) (messages []jetstream.Msg, orders []order, _ error) {
	batch, err := consumer.Fetch(size, jetstream.FetchMaxWait(ackWait/4))
	if err != nil {
		return nil, nil, err
	}
	for m := range batch.Messages() {
		var o order
		meta, err := m.Metadata()
		if err := errors.Join(err, json.Unmarshal(m.Data(), &o)); err != nil {
			return nil, nil, err
		}
		if meta.NumDelivered > 1 {
			o.Fail, o.Stall = false, false
		}
		messages, orders = append(messages, m), append(orders, o)
	}
	return messages, orders, batch.Error()
}

// deliver goes on after an order that fails, so that the later ones keep their faults.
func deliver(ctx context.Context, messages []jetstream.Msg, orders []order, handle handler) error {
	if len(orders) == 0 {
		return nil
	}
	n, failure := handle(ctx, orders)
	for _, m := range messages[:n] {
		if err := m.Ack(); err != nil {
			return err
		}
	}
	if failure == nil {
		return nil
	}
	if !errors.Is(failure, errPlanned) && !errors.Is(failure, idempotency.ErrInFlight) {
		log.Printf("order %s: %v", orders[n].Meta.ID, failure)
	}
	if err := messages[n].NakWithDelay(retryDelay); err != nil {
		return err
	}
	return deliver(ctx, messages[n+1:], orders[n+1:], handle)
}
