// Command watermill handles each message in the RabbitMQ queue "orders" once,
// through a Watermill router, and publishes a receipt for it.
package main

import (
	"cmp"
	"context"
	"fmt"
	"log"
	"os"
	"os/signal"
	"sync"
	"syscall"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/message/router/middleware"

	"github.com/idempotency/idempotency"
)

var retryDelay = 10 * time.Second

func main() {
	if len(os.Args) != 2 {
		log.Fatal("usage: watermill AMQP_URL")
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	guard := newGuard(idempotency.NewInMemoryStore()) // replicas need redisstore or sqlstore
	err := consume(ctx, os.Args[1], guard, charge)
	if stop(); err != nil {
		log.Fatal(err)
	}
}

func charge(m *message.Message) ([]*message.Message, error) {
	_, err := fmt.Printf("charged %s\n", m.Payload)
	// A second run gives the receipt the same id, so its consumer can skip it.
	return []*message.Message{message.NewMessage(idempotency.Join("receipt", m.UUID), m.Payload)}, err
}

func newGuard(store idempotency.Store) idempotency.Guard[*message.Message] {
	return idempotency.Guard[*message.Message]{
		Store:       store,
		Key:         key,
		RequireKey:  true, // the UUID is empty unless the producer uses Watermill too
		Fingerprint: func(m *message.Message) string { return idempotency.Digest(m.Payload) },
		MaxAttempts: 5,
	}
}

// key has the handler's name, so that handlers of the same message can share a store.
func key(m *message.Message) string {
	return idempotency.Join(cmp.Or(message.HandlerNameFromCtx(m.Context()), "unnamed"), m.UUID)
}

// once guards a handler, and publishes what it produces. The router would do
// that after the id is recorded, when a failure would lose those messages.
func once(guard idempotency.Guard[*message.Message], pub message.Publisher, topic string) message.HandlerMiddleware {
	return func(next message.HandlerFunc) message.HandlerFunc {
		handle := guard.Wrap(func(ctx context.Context, m *message.Message) error {
			defer m.SetContext(m.Context())
			m.SetContext(ctx) // ends if the lease is lost
			produced, err := next(m)
			if err != nil || len(produced) == 0 {
				return err
			}
			return pub.Publish(topic, produced...)
		})
		return func(m *message.Message) ([]*message.Message, error) {
			// A signal lets the running handler finish.
			return nil, handle(context.WithoutCancel(m.Context()), m)
		}
	}
}

// retry runs a failed message again after a delay. A nack would bring it straight
// back, and count towards the queue's delivery limit.
func retry(next message.HandlerFunc) message.HandlerFunc {
	return func(m *message.Message) ([]*message.Message, error) {
		for {
			produced, err := next(m)
			if err == nil {
				return produced, nil
			}
			log.Printf("message %q: %v", m.UUID, err)
			select {
			case <-time.After(retryDelay):
			case <-m.Context().Done():
				return nil, err
			}
		}
	}
}

// closeWhenIdle closes sub once ctx has ended and the running handler has finished. Left to
// ctx alone, it would subscribe again at random, and spend deliveries each time.
func closeWhenIdle(ctx context.Context, sub message.Subscriber) message.HandlerMiddleware {
	var running sync.RWMutex
	context.AfterFunc(ctx, func() {
		running.Lock()
		defer running.Unlock()
		_ = sub.Close()
	})
	return func(next message.HandlerFunc) message.HandlerFunc {
		return func(m *message.Message) ([]*message.Message, error) {
			running.RLock()
			defer running.RUnlock()
			if err := ctx.Err(); err != nil {
				return nil, err
			}
			produced, err := next(m)
			if err == nil {
				m.Ack() // the router's own would come after the close
			}
			return produced, err
		}
	}
}

func consume(ctx context.Context, url string, guard idempotency.Guard[*message.Message], handler message.HandlerFunc) error {
	logger := watermill.NewSlogLogger(nil)
	config := amqp.NewDurableQueueConfig(url)
	config.Marshaler, config.TopologyBuilder, config.Consume.Arguments = marshaler{}, &declared{}, noStreams
	conn, err := amqp.NewConnection(config.Connection, logger)
	if err != nil {
		return err
	}
	defer conn.Close()
	for _, queue := range []string{"orders-parked", "receipts", "orders"} {
		if err := declare(conn.Connection(), queue); err != nil {
			return err
		}
	}
	sub, err := amqp.NewSubscriber(config, logger)
	if err != nil {
		return err
	}
	defer sub.Close()
	pub := publisher{conn}
	park, err := middleware.PoisonQueueWithFilter(pub, "orders-parked", idempotency.Permanent)
	if err != nil {
		return err
	}
	router, err := message.NewRouter(message.RouterConfig{}, logger)
	if err != nil {
		return err
	}
	// The router gets no publisher: on a signal it would close it under a running handler.
	router.AddHandler("billing", "orders", sub, "", nil, handler).
		AddMiddleware(closeWhenIdle(ctx, sub), retry, park, middleware.Recoverer, once(guard, pub, "receipts"))
	return router.Run(ctx)
}
