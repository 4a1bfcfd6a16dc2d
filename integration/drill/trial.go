package main

import (
	"context"
	"database/sql"
	"encoding/json"
	"errors"
	"fmt"
	"os/exec"
	"syscall"
	"time"

	_ "github.com/jackc/pgx/v5/stdlib"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
)

const stream, durable = "orders", "ledger"

// A site is one process's connections to the two servers.
type site struct {
	natsURL, postgresURL string
	js                   jetstream.JetStream
	db                   *sql.DB
}

func connect(natsURL, postgresURL string) (*site, error) {
	conn, err := nats.Connect(natsURL)
	if err != nil {
		return nil, err
	}
	js, jsErr := jetstream.New(conn)
	db, dbErr := sql.Open("pgx", postgresURL)
	if err := errors.Join(jsErr, dbErr); err != nil {
		conn.Close()
		return nil, err
	}
	db.SetMaxIdleConns(2 * handlers)
	return &site{natsURL, postgresURL, js, db}, nil
}

func (s *site) close() {
	s.js.Conn().Close()
	s.db.Close()
}

type result struct {
	deliveries  uint64
	lost, twice int
}

// trial takes one strategy through the plan, until every message is acked.
func (s *site) trial(ctx context.Context, p plan, strategy string) (r result, err error) {
	consumer, err := s.prepare(ctx, p)
	if err != nil {
		return r, err
	}
	ctx, killAll := context.WithCancel(ctx)
	var started []*exec.Cmd
	defer func() {
		killAll()
		for _, worker := range started {
			_ = worker.Wait() // only an early return leaves any to reap
		}
	}()
	var fleet [workers]*exec.Cmd
	hire := func(i int) (err error) {
		if fleet[i], err = s.spawn(ctx, strategy); err == nil {
			started = append(started, fleet[i])
		}
		return err
	}
	for i := range fleet {
		if err := hire(i); err != nil {
			return r, err
		}
	}

	killed := map[*exec.Cmd]bool{}
	for _, b := range p.blows {
		if _, err := await(ctx, consumer, func(c *jetstream.ConsumerInfo) bool { return c.Delivered.Stream >= b.after }); err != nil {
			return r, err
		}
		victim := fleet[b.worker]
		killed[victim] = b.signal == syscall.SIGKILL
		if err := errors.Join(victim.Process.Signal(b.signal), hire(b.worker)); err != nil {
			return r, err
		}
	}
	info, err := await(ctx, consumer, func(c *jetstream.ConsumerInfo) bool { return c.NumPending == 0 && c.NumAckPending == 0 })
	if err != nil {
		return r, err
	}

	// A stalled handler may still write after a copy's ack, so count only once all have left.
	for _, worker := range fleet {
		if err := worker.Process.Signal(syscall.SIGTERM); err != nil {
			return r, err
		}
	}
	for _, worker := range started {
		if err := worker.Wait(); err != nil && !killed[worker] {
			return r, fmt.Errorf("a worker did not stop cleanly: %w", err)
		}
	}
	r, err = s.count(ctx, p.orders)
	r.deliveries = info.Delivered.Consumer
	return r, err
}

// prepare clears away the last trial and publishes the plan's messages.
func (s *site) prepare(ctx context.Context, p plan) (jetstream.Consumer, error) {
	// The ledger has no unique key, which would do the strategies' work for them.
	if _, err := s.db.ExecContext(ctx, `DROP TABLE IF EXISTS ledger, seen, idempotency_keys;
		CREATE TABLE ledger (id text); CREATE TABLE seen (id text PRIMARY KEY)`); err != nil {
		return nil, err
	}
	if err := s.js.DeleteStream(ctx, stream); err != nil && !errors.Is(err, jetstream.ErrStreamNotFound) {
		return nil, err
	}
	orders, err := s.js.CreateStream(ctx, jetstream.StreamConfig{Name: stream})
	if err != nil {
		return nil, err
	}
	for _, o := range p.messages {
		body, err := json.Marshal(o)
		if err != nil {
			return nil, err
		}
		// No Nats-Msg-Id: the duplicates stand for those that the server's window misses.
		if _, err := s.js.Publish(ctx, stream, body); err != nil {
			return nil, err
		}
	}
	return orders.CreateConsumer(ctx, jetstream.ConsumerConfig{Durable: durable, AckWait: ackWait})
}

func await(ctx context.Context, c jetstream.Consumer, reached func(*jetstream.ConsumerInfo) bool) (*jetstream.ConsumerInfo, error) {
	for ; ; time.Sleep(10 * time.Millisecond) {
		if info, err := c.Info(ctx); err != nil || reached(info) {
			return info, err
		}
	}
}

// count asks the ledger alone, and trusts no worker's account.
func (s *site) count(ctx context.Context, orders int) (r result, err error) {
	err = s.db.QueryRowContext(ctx, `SELECT $1 - count(*), count(*) FILTER (WHERE entries > 1)
		FROM (SELECT count(*) AS entries FROM ledger GROUP BY id) AS applied`, orders).Scan(&r.lost, &r.twice)
	return r, err
}
