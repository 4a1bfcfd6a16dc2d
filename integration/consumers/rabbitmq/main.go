// Command rabbitmq handles each message in the RabbitMQ queue "orders" once.
package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"os/signal"
	"syscall"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/idempotency/idempotency"
)

var retryDelay = 10 * time.Second

func main() {
	if len(os.Args) != 2 {
		log.Fatal("usage: rabbitmq AMQP_URL")
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	guard := newGuard(idempotency.NewInMemoryStore()) // replicas need redisstore or sqlstore
	err := consume(ctx, os.Args[1], guard.Wrap(charge))
	if stop(); err != nil {
		log.Fatal(err)
	}
}

func charge(_ context.Context, d amqp.Delivery) error {
	_, err := fmt.Printf("charged %s\n", d.Body)
	return err
}

func newGuard(store idempotency.Store) idempotency.Guard[amqp.Delivery] {
	return idempotency.Guard[amqp.Delivery]{
		Store:       store,
		Key:         func(d amqp.Delivery) string { return d.MessageId },
		RequireKey:  true, // RabbitMQ has no id of its own to fall back on
		Fingerprint: func(d amqp.Delivery) string { return idempotency.Digest(d.Body) },
		MaxAttempts: 5,
	}
}

func consume(ctx context.Context, url string, handle func(context.Context, amqp.Delivery) error) error {
	conn, err := amqp.Dial(url)
	if err != nil {
		return err
	}
	defer conn.Close()
	ch, err := conn.Channel()
	if err != nil {
		return err
	}
	defer ch.Close() // requeues whatever is not acked
	if err := errors.Join(declare(ch), ch.Qos(32, 0, false)); err != nil {
		return err
	}
	deliveries, err := ch.Consume("orders", "", false, false, false, false, nil)
	if err != nil {
		return err
	}
	for ctx.Err() == nil {
		select {
		case <-ctx.Done():
		case d, open := <-deliveries:
			if !open {
				return errors.New("the queue or its connection is gone")
			}
			// A signal lets the running handler finish.
			if err := settle(d, handle(context.WithoutCancel(ctx), d)); err != nil {
				return err
			}
		}
	}
	return nil
}

func settle(d amqp.Delivery, result error) error {
	if result == nil {
		return d.Ack(false)
	}
	log.Printf("message %q: %v", d.MessageId, result)
	if idempotency.Permanent(result) {
		return d.Reject(false) // to the dead-letter queue
	}
	// A requeued message comes straight back, so hold it first. If the channel
	// has closed by then, that has requeued it.
	time.AfterFunc(retryDelay, func() { _ = d.Reject(true) })
	return nil
}

func declare(ch *amqp.Channel) error {
	if _, err := ch.QueueDeclare("orders-parked", true, false, false, false, amqp.Table{"x-queue-type": "quorum"}); err != nil {
		return err
	}
	_, err := ch.QueueDeclare("orders", true, false, false, false, amqp.Table{
		"x-queue-type":              "quorum",
		"x-dead-letter-exchange":    "",
		"x-dead-letter-routing-key": "orders-parked",
		"x-dead-letter-strategy":    "at-least-once",  // the default can lose a message on the way
		"x-overflow":                "reject-publish", // which that strategy needs
	})
	return err
}
