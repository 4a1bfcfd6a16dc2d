package main

import (
	"context"
	"testing"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/integration/consumers/internal/consumertest"
)

func TestMain(m *testing.M) {
	retryDelay = consumertest.RetryDelay
	consumertest.Main(m, main)
}

func TestConsumer(t *testing.T) {
	broker := consumertest.NewRabbitMQ(t, func(id string) amqp.Publishing { return amqp.Publishing{MessageId: id} })
	consumertest.RunOnRabbitMQ(t, broker, consumertest.Program[amqp.Delivery]{
		Guard: newGuard,
		Consume: func(ctx context.Context, guard idempotency.Guard[amqp.Delivery], handle consumertest.Handler) error {
			return consume(ctx, broker.URL, guard.Wrap(func(ctx context.Context, d amqp.Delivery) error { return handle(ctx, string(d.Body)) }))
		},
	})
}
