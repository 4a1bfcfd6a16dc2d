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
	const prefetch = 32
	if err := errors.Join(declare(conn, "orders-parked"), declare(conn, "orders"), ch.Qos(prefetch, 0, false)); err != nil {
		return err
	}
	deliveries, err := ch.Consume("orders", "", false, false, false, false, noStreams)
	if err != nil {
		return err
	}
	retries := make(chan amqp.Delivery, prefetch)
	for ctx.Err() == nil {
		d, open := amqp.Delivery{}, true
		select {
		case <-ctx.Done():
			return nil
		case d = <-retries:
		case d, open = <-deliveries:
		}
		if !open {
			return errors.New("the queue or its connection is gone")
		}
		err := handle(context.WithoutCancel(ctx), d) // a signal lets the running handler finish
		if idempotency.Permanent(err) {
			log.Printf("parking message %q: %v", d.MessageId, err)
			err = park(conn, d)
		}
		if err != nil {
			// A requeue would come straight back, and count towards the queue's delivery limit.
			log.Printf("message %q: %v", d.MessageId, err)
			time.AfterFunc(retryDelay, func() { retries <- d })
		} else if err := d.Ack(false); err != nil {
			return err
		}
	}
	return nil
}

// park publishes a copy, since a reject deletes the message if its queue has no
// dead-letter route. Expiration would delete the copy, and UserId have it refused.
func park(conn *amqp.Connection, d amqp.Delivery) error {
	return publish(conn, "orders-parked", amqp.Publishing{
		MessageId: d.MessageId, Headers: d.Headers, Body: d.Body,
		ContentType: d.ContentType, ContentEncoding: d.ContentEncoding, Type: d.Type, AppId: d.AppId,
		CorrelationId: d.CorrelationId, ReplyTo: d.ReplyTo, Priority: d.Priority, Timestamp: d.Timestamp,
	})
}
