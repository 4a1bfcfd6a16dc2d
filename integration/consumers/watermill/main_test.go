package main

import (
	"context"
	"errors"
	"testing"

	"github.com/ThreeDotsLabs/watermill/message"
	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/integration/consumers/internal/consumertest"
)

func TestMain(m *testing.M) {
	retryDelay = consumertest.RetryDelay
	consumertest.Main(m, main)
}

func TestConsumer(t *testing.T) {
	broker := consumertest.NewRabbitMQ(t, func(ch *amqp.Channel) error {
		_, err := ch.QueueDeclare("orders", true, false, false, false, nil)
		return err
	}, func(id string) amqp.Publishing {
		return amqp.Publishing{Headers: amqp.Table{"_watermill_message_uuid": id}}
	})
	consumertest.Run(t, consumertest.Program[*message.Message]{
		Broker: broker,
		Args:   []string{broker.URL},
		Guard:  newGuard,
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
