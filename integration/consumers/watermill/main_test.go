package main

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/pubsub/gochannel"
	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/integration/consumers/internal/consumertest"
)

func TestMain(m *testing.M) {
	retryDelay = consumertest.RetryDelay
	consumertest.Main(m, main)
}

func TestConsumer(t *testing.T) {
	broker := consumertest.NewRabbitMQ(t, func(id string) amqp.Publishing {
		return amqp.Publishing{Headers: amqp.Table{"_watermill_message_uuid": id}}
	})
	consumertest.RunOnRabbitMQ(t, broker, consumertest.Program[*message.Message]{
		Guard: newGuard,
		Consume: func(ctx context.Context, guard idempotency.Guard[*message.Message], handle consumertest.Handler) error {
			return consume(ctx, broker.URL, guard, func(m *message.Message) ([]*message.Message, error) {
				return nil, handle(m.Context(), string(m.Payload))
			})
		},
	})

	t.Run("one receipt for each order", func(t *testing.T) {
		broker.Reset(t)
		for _, id := range []string{"a", "a", "b"} {
			broker.Publish(t, id, id)
		}
		began := make(chan string, 3)
		stop := consumertest.Start(t, func(ctx context.Context) error {
			return consume(ctx, broker.URL, newGuard(idempotency.NewInMemoryStore()), func(m *message.Message) ([]*message.Message, error) {
				if began <- m.UUID; m.UUID == "b" {
					<-ctx.Done() // its receipt goes out during the shutdown
				}
				return charge(m)
			})
		})
		for consumertest.Receive(t, began) != "b" {
			continue
		}
		stop()
		consumertest.Eventually(t, "receipts", func() []string { return broker.Bodies(t, "receipts") }, "a", "b")
	})

	for name, spoil := range map[string]func(*testing.T){
		"receipts are unroutable": func(t *testing.T) { broker.Delete(t, "receipts") },
		"receipts are refused":    func(t *testing.T) { broker.Replace(t, "receipts", consumertest.Holding(0)) },
		"the handler panics":      func(*testing.T) { panic("no card") },
	} {
		t.Run(name, func(t *testing.T) {
			broker.Reset(t)
			broker.Replace(t, "orders", amqp.Table{"x-queue-type": "quorum", "x-delivery-limit": 0})
			broker.Publish(t, "a", "a")
			runs, repaired := 0, make(chan struct{})
			consumertest.Start(t, func(ctx context.Context) error {
				return consume(ctx, broker.URL, newGuard(idempotency.NewInMemoryStore()), func(m *message.Message) ([]*message.Message, error) {
					if runs++; runs == 1 {
						spoil(t)
					} else {
						broker.Replace(t, "receipts", nil)
						close(repaired)
					}
					return charge(m)
				})
			})
			consumertest.Receive(t, repaired)
			consumertest.Eventually(t, "receipts", func() []string { return broker.Bodies(t, "receipts") }, "a")
		})
	}
}

func TestHandlersOfOneMessageShareAStore(t *testing.T) {
	pubSub := gochannel.NewGoChannel(gochannel.Config{BlockPublishUntilSubscriberAck: true}, nil)
	router, err := message.NewRouter(message.RouterConfig{}, nil)
	consumertest.Must(t, err)
	router.AddMiddleware(once(newGuard(idempotency.NewInMemoryStore()), pubSub, "receipts"))
	var runs atomic.Int64
	for _, name := range []string{"billing", "email"} {
		router.AddConsumerHandler(name, "orders", pubSub, func(*message.Message) error { runs.Add(1); return nil })
	}
	consumertest.Start(t, router.Run)
	consumertest.Receive(t, router.Running())
	consumertest.Must(t, pubSub.Publish("orders", message.NewMessage("1", nil), message.NewMessage("1", nil)))
	if n := runs.Load(); n != 2 {
		t.Errorf("%d runs, want one for each handler", n)
	}
}

var errDown = errors.New("broker down")

// A flakyPublisher fails its first call.
type flakyPublisher struct {
	message.Publisher
	calls int
}

func (p *flakyPublisher) Publish(string, ...*message.Message) error {
	if p.calls++; p.calls == 1 {
		return errDown
	}
	return nil
}

func TestFailedPublishIsRetried(t *testing.T) {
	var pub flakyPublisher
	handle := once(newGuard(idempotency.NewInMemoryStore()), &pub, "receipts")(charge)
	for i, want := range []error{errDown, nil, nil} {
		if produced, err := handle(message.NewMessage("1", nil)); !errors.Is(err, want) || produced != nil {
			t.Errorf("delivery %d: %v, %v; want no messages and %v", i, produced, err, want)
		}
	}
	if pub.calls != 2 {
		t.Errorf("published %d times, want a failure and a success", pub.calls)
	}
}
