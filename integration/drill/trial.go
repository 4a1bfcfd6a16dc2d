package main

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"strings"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/idempotency/idempotency/integration/internal/servers"
)

// A lab is the servers that the trials share.
type lab struct{ broker, database *servers.Server }

type result struct {
	deliveries  uint64
	lost, twice int
}

// newSite returns a site under a name that no other trial has.
func (l lab) newSite(ctx context.Context) (*site, error) {
	return connect(ctx, "trial_"+strings.ToLower(rand.Text()), l.broker.URL, l.database.URL, false)
}

// trial takes one strategy through the plan, until every message is acked.
func (l lab) trial(ctx context.Context, p plan, strategy string) (r result, err error) {
	s, err := l.newSite(ctx)
	if err != nil {
		return r, err
	}
	defer s.close()
	consumer, err := s.prepare(ctx, p)
	if err != nil {
		return r, err
	}
	f := &fleet{lab: l, strategy: strategy, site: s.name}
	defer f.close()
	for i := range workers {
		if err := f.hire(ctx, i); err != nil {
			return r, err
		}
	}
	for _, b := range p.blows {
		if _, err := await(ctx, consumer, func(c *jetstream.ConsumerInfo) bool { return c.Delivered.Stream >= b.after }); err != nil {
			return r, err
		}
		if err := f.strike(ctx, b); err != nil {
			return r, err
		}
	}
	info, err := await(ctx, consumer, func(c *jetstream.ConsumerInfo) bool { return c.NumPending == 0 && c.NumAckPending == 0 })
	if err != nil {
		return r, err
	}

	// A stalled or frozen handler may still write after a copy's ack, so count only once all have left.
	if err := f.stop(); err != nil {
		return r, err
	}
	r, err = s.count(ctx, p.orders)
	r.deliveries = info.Delivered.Consumer
	return r, err
}

// prepare makes the site's tables and stream, and publishes the plan's messages.
func (s *site) prepare(ctx context.Context, p plan) (jetstream.Consumer, error) {
	// The ledger has no unique key, which would do the strategies' work for them.
	if _, err := s.db.ExecContext(ctx, "CREATE SCHEMA "+s.name+
		"; CREATE TABLE ledger (id text); CREATE TABLE seen (id text PRIMARY KEY)"); err != nil {
		return nil, err
	}
	orders, err := s.js.CreateStream(ctx, jetstream.StreamConfig{Name: s.name})
	if err != nil {
		return nil, err
	}
	for _, o := range p.messages {
		body, err := json.Marshal(o)
		if err != nil {
			return nil, err
		}
		// No Nats-Msg-Id: the duplicates stand for those that the server's window misses.
		if _, err := s.js.Publish(ctx, s.name, body); err != nil {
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
