package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log"
	"os"
	"os/exec"
	"slices"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"golang.org/x/sync/errgroup"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/sqlstore"
)

// workerEnv names the strategy of a process that is to be a worker.
const workerEnv = "IDEMPOTENCY_DRILL_WORKER"

// spawn runs this program again as a worker, and returns once it is consuming.
func (s *site) spawn(ctx context.Context, strategy string) (*exec.Cmd, error) {
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	cmd := exec.CommandContext(ctx, self, s.natsURL, s.postgresURL)
	cmd.Env, cmd.Stderr = append(os.Environ(), workerEnv+"="+strategy), os.Stderr
	if _, err := cmd.StdinPipe(); err != nil {
		return nil, err
	}
	ready, err := cmd.StdoutPipe()
	if err != nil {
		return nil, err
	}
	if err := cmd.Start(); err != nil {
		return nil, err
	}
	if _, err := ready.Read(make([]byte, 1)); err != nil {
		return nil, fmt.Errorf("a worker did not start: %w", errors.Join(err, cmd.Wait()))
	}
	return cmd, nil
}

// work consumes orders until ctx ends, then finishes those that it has begun.
func work(ctx context.Context, name, natsURL, postgresURL string) error {
	go func() {
		_, _ = io.Copy(io.Discard, os.Stdin) // ends when the drill does, however it dies
		os.Exit(1)
	}()
	s, err := connect(natsURL, postgresURL)
	if err != nil {
		return err
	}
	defer s.close()
	store, err := sqlstore.New(ctx, s.db, sqlstore.Postgres, durable, nil)
	if err != nil {
		return err
	}
	consumer, err := s.js.Consumer(ctx, stream, durable)
	if err != nil {
		return err
	}
	strategy := strategies[slices.IndexFunc(strategies, func(s strategy) bool { return s.name == name })]
	handle := strategy.guard(s.db, idempotency.Guard[order]{Store: store, Lease: lease})
	fmt.Println("ready")

	group, ctx := errgroup.WithContext(ctx)
	for range handlers {
		group.Go(func() error {
			for ctx.Err() == nil {
				m, err := consumer.Next(jetstream.FetchMaxWait(ackWait / 4))
				if err == nil {
					err = deliver(context.WithoutCancel(ctx), m, handle)
				}
				if err != nil && !errors.Is(err, nats.ErrTimeout) {
					return err
				}
			}
			return nil
		})
	}
	return group.Wait()
}

func deliver(ctx context.Context, m jetstream.Msg, handle handler) error {
	var o order
	meta, err := m.Metadata()
	if err := errors.Join(err, json.Unmarshal(m.Data(), &o)); err != nil {
		return err
	}
	if meta.NumDelivered > 1 {
		o.Fail, o.Stall = false, false
	}
	if err = handle(ctx, o); err == nil {
		return m.Ack()
	}
	if !errors.Is(err, errPlanned) && !errors.Is(err, idempotency.ErrInFlight) {
		log.Printf("order %s: %v", o.Meta.ID, err)
	}
	return m.NakWithDelay(retryDelay)
}
