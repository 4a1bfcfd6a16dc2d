package main

import (
	"context"
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/integration/consumers/internal/consumertest"
	"github.com/idempotency/idempotency/integration/internal/servers"
)

func TestMain(m *testing.M) {
	retryDelay = consumertest.RetryDelay
	consumertest.Main(m, main)
}

func TestConsumer(t *testing.T) {
	t.Parallel()
	for _, retention := range []jetstream.RetentionPolicy{jetstream.LimitsPolicy, jetstream.WorkQueuePolicy, jetstream.InterestPolicy} {
		for _, flag := range []string{"-batch=false", "-batch"} {
			t.Run(retention.String()+flag, func(t *testing.T) {
				t.Parallel()
				b := newBroker(t)
				b.retention = retention
				p := consumertest.Program[jetstream.Msg]{Broker: b, Args: []string{flag, b.url}, BrokerIDs: true, Guard: newGuard, Consume: b.consume}
				if flag == "-batch" {
					p.Consume = b.consumeBatches
				}
				consumertest.Run(t, p)
			})
		}
	}
}

func TestLargestMessageIsParkedWhole(t *testing.T) {
	t.Parallel()
	b := newBroker(t)
	body := strings.Repeat("x", int(b.js.Conn().MaxPayload())-len("NATS/1.0\r\nNats-Msg-Id: 1\r\n\r\n"))
	b.Publish(t, "1", body)
	m, err := b.consumer.Next()
	consumertest.Must(t, err)
	consumertest.Must(t, park(t.Context(), b.js, m, idempotency.ErrIDReused))

	parked, err := b.js.Stream(t.Context(), "orders-parked")
	consumertest.Must(t, err)
	first, err := parked.GetMsg(t.Context(), 1)
	consumertest.Must(t, err)
	second, err := parked.GetMsg(t.Context(), 2)
	consumertest.Must(t, err)
	if h := second.Header; string(first.Data) != body || h.Get("Body-Sequence") != "1" || h.Get("Original-Nats-Msg-Id") != "1" {
		t.Errorf("parked %d of %d bytes, and the headers %v", len(first.Data), len(body), h)
	}
}

func TestParkingStreamThatDropsIsRefused(t *testing.T) {
	t.Parallel()
	b := newBroker(t)
	for _, c := range []struct {
		config  jetstream.StreamConfig
		refused bool
	}{
		{jetstream.StreamConfig{Retention: jetstream.InterestPolicy}, true},
		{jetstream.StreamConfig{MaxMsgs: 1}, true},
		{jetstream.StreamConfig{MaxBytes: 1000}, true},
		{jetstream.StreamConfig{MaxMsgsPerSubject: 1, Discard: jetstream.DiscardNew}, true},
		{jetstream.StreamConfig{MaxMsgs: 1, Discard: jetstream.DiscardNew}, false},
		{jetstream.StreamConfig{Retention: jetstream.WorkQueuePolicy}, false},
	} {
		b.Reset(t)
		c.config.Name = "orders-parked"
		_, err := b.js.CreateStream(t.Context(), c.config)
		consumertest.Must(t, err)
		js, _, err := connect(t.Context(), b.url)
		if err == nil {
			js.Conn().Close()
		}
		if (err != nil) != c.refused {
			t.Errorf("%+v: got the error %v", c.config, err)
		}
	}
}

func TestDeliveryLimitIsLiftedOrRefused(t *testing.T) {
	t.Parallel()
	b := newBroker(t)
	consumertest.Must(t, b.js.DeleteConsumer(t.Context(), "orders", "billing"))
	_, err := b.js.CreateConsumer(t.Context(), "orders", jetstream.ConsumerConfig{Durable: "billing", MaxDeliver: 1})
	consumertest.Must(t, err)
	js, consumer, err := connect(t.Context(), b.url)
	if err != nil { // older servers cannot change it
		return
	}
	defer js.Conn().Close()
	if limit := consumer.CachedInfo().Config.MaxDeliver; limit > 0 {
		t.Errorf("the consumer stops after %d deliveries", limit)
	}
}

func TestBatchParksOnlyTheCulprit(t *testing.T) {
	t.Parallel()
	b := newBroker(t)
	b.Reset(t)
	for _, o := range [][2]string{{"1", "a"}, {"1", "reused"}, {"2", "b"}, {"3", "c"}} {
		b.Publish(t, o[0], o[1])
	}
	handled := make(chan string, 10)
	stop := consumertest.Start(t, func(ctx context.Context) error {
		return b.consumeBatches(ctx, newGuard(idempotency.NewInMemoryStore()), func(_ context.Context, body string) error {
			handled <- body
			return nil
		})
	})
	consumertest.Eventually(t, "handled and left", func() []int { return []int{len(handled), b.Left(t)} }, 3, 0)
	stop()
	consumertest.Eventually(t, "parked", func() []string { return b.Parked(t) }, "reused")
}

func TestRecreatedStreamGivesNewKeys(t *testing.T) {
	t.Parallel()
	b := newBroker(t)
	var keys [2]string
	for i := range keys {
		b.Reset(t)
		b.Publish(t, "", "a")
		m, err := b.consumer.Next()
		consumertest.Must(t, err)
		keys[i] = key(m)
	}
	if keys[0] == keys[1] {
		t.Errorf("both first messages have the key %q", keys[0])
	}
}

func TestFailedParkingKeepsTheMessage(t *testing.T) {
	t.Parallel()
	b := newBroker(t)
	b.Reset(t) // leaves no stream to park in
	b.Publish(t, "1", "a")
	m, err := b.consumer.Next()
	consumertest.Must(t, err)
	settle(t.Context(), b.js, m, idempotency.ErrIDReused)
	if err := m.Nak(); err != nil {
		t.Errorf("the message was settled: %v", err)
	}
}

type broker struct {
	url      string
	js       jetstream.JetStream
	consumer jetstream.Consumer

	retention jetstream.RetentionPolicy // of orders, from the next Reset
}

func newBroker(t *testing.T) *broker {
	b := &broker{url: servers.For(t, servers.NATS).URL}
	var err error
	b.js, b.consumer, err = connect(t.Context(), b.url)
	consumertest.Must(t, err)
	t.Cleanup(b.js.Conn().Close)
	return b
}

func (b *broker) consume(ctx context.Context, guard idempotency.Guard[jetstream.Msg], handle consumertest.Handler) error {
	return consume(ctx, b.url, guard.Wrap(func(ctx context.Context, m jetstream.Msg) error { return handle(ctx, string(m.Data())) }))
}

func (b *broker) consumeBatches(ctx context.Context, guard idempotency.Guard[jetstream.Msg], handle consumertest.Handler) error {
	return consumeBatches(ctx, b.url, guard.WrapBatch(func(ctx context.Context, ms []jetstream.Msg) (int, error) {
		for i, m := range ms {
			if err := handle(ctx, string(m.Data())); err != nil {
				return i, err
			}
		}
		return len(ms), nil
	}))
}

func (b *broker) Reset(t *testing.T) {
	ctx := t.Context()
	for _, name := range []string{"orders", "orders-parked"} {
		if err := b.js.DeleteStream(ctx, name); !errors.Is(err, jetstream.ErrStreamNotFound) {
			consumertest.Must(t, err)
		}
	}
	// A short window lets duplicates through to the consumer.
	_, err := b.js.CreateStream(ctx, jetstream.StreamConfig{Name: "orders", Retention: b.retention, Duplicates: 100 * time.Millisecond})
	consumertest.Must(t, err)
	b.consumer, err = b.js.CreateConsumer(ctx, "orders", jetstream.ConsumerConfig{Durable: "billing"})
	consumertest.Must(t, err)
}

func (b *broker) Publish(t *testing.T, id, body string) {
	consumertest.Eventually(t, "dropped as a duplicate", func() []bool {
		ack, err := b.js.Publish(t.Context(), "orders", []byte(body), jetstream.WithMsgID(id))
		consumertest.Must(t, err)
		return []bool{ack.Duplicate}
	}, false)
}

func (b *broker) Left(t *testing.T) int {
	info, err := b.consumer.Info(t.Context())
	consumertest.Must(t, err)
	return int(info.NumPending) + info.NumAckPending
}

func (b *broker) Parked(t *testing.T) (bodies []string) {
	parked, err := b.js.Stream(t.Context(), "orders-parked")
	consumertest.Must(t, err)
	for i := range parked.CachedInfo().State.Msgs {
		m, err := parked.GetMsg(t.Context(), i+1)
		consumertest.Must(t, err)
		if m.Header.Get("Error") == "" || m.Header.Get("Key") == "" {
			t.Errorf("parked with the headers %v, want its error and key", m.Header)
		}
		bodies = append(bodies, string(m.Data))
	}
	return bodies
}
