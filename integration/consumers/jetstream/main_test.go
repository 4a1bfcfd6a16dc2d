package main

import (
	"context"
	"errors"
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

func TestOneAtATime(t *testing.T) {
	t.Parallel()
	b := newBroker(t)
	consumertest.Run(t, consumertest.Program[jetstream.Msg]{
		Broker: b, Args: []string{b.url}, BrokerIDs: true, Guard: newGuard,
		Consume: func(ctx context.Context, guard idempotency.Guard[jetstream.Msg], handle consumertest.Handler) error {
			return consume(ctx, b.url, guard.Wrap(func(ctx context.Context, m jetstream.Msg) error { return handle(ctx, string(m.Data())) }))
		},
	})
}

func TestBatches(t *testing.T) {
	t.Parallel()
	b := newBroker(t)
	consumertest.Run(t, consumertest.Program[jetstream.Msg]{
		Broker: b, Args: []string{"-batch", b.url}, BrokerIDs: true, Guard: newGuard, Consume: b.consumeBatches,
	})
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
}

func newBroker(t *testing.T) *broker {
	b := &broker{url: servers.For(t, servers.NATS).URL}
	var err error
	b.js, _, err = connect(t.Context(), b.url)
	consumertest.Must(t, err)
	t.Cleanup(b.js.Conn().Close)
	return b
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
	_, err := b.js.CreateStream(ctx, jetstream.StreamConfig{Name: "orders", Duplicates: 100 * time.Millisecond})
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
