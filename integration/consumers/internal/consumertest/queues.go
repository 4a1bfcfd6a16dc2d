package consumertest

import (
	"context"
	"errors"
	"maps"
	"strings"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/idempotency/idempotency"
)

// RunOnRabbitMQ is [Run] on each type of queue, and then on queues and messages
// that are made to lose something.
func RunOnRabbitMQ[M any](t *testing.T, r *RabbitMQ, p Program[M]) {
	p.Broker, p.Args = r, []string{r.URL}
	q := queueSuite[M]{r, p}
	run := func(t *testing.T, name string, test func(*testing.T)) {
		t.Run(name, func(t *testing.T) { r.Reset(t); test(t) })
	}
	for _, r.queueType = range []string{"quorum", "classic"} {
		t.Run(r.queueType, func(t *testing.T) {
			Run(t, p)
			run(t, "headers of every type", q.headers)
			run(t, "redriven", q.redriven)
		})
	}
	run(t, "no queues yet", q.noQueues)
	run(t, "delivery limit", q.deliveryLimit)
	run(t, "parking queue is deleted", func(t *testing.T) {
		q.failedParking(t, func() { r.Delete(t, "orders-parked") }, func() { r.Replace(t, "orders-parked", nil) })
	})
	run(t, "parking queue is full", func(t *testing.T) {
		q.failedParking(t, func() {
			r.Replace(t, "orders-parked", Holding(1))
			r.send(t, "orders-parked", amqp.Publishing{})
		}, func() {
			_, _, err := r.ch.Get("orders-parked", true)
			Must(t, err)
		})
	})
	run(t, "auto-delete queue is refused", q.autoDelete)
	run(t, "stream is not read", q.stream)
}

// Holding returns the arguments of a queue that refuses more than n messages.
func Holding(n int) amqp.Table { return amqp.Table{"x-max-length": n, "x-overflow": "reject-publish"} }

type queueSuite[M any] struct {
	*RabbitMQ
	program Program[M]
}

// start runs the program with a handler that fails so many times. want checks the
// results of its next deliveries.
func (q queueSuite[M]) start(t *testing.T, failures int) (want func(...error), stop func()) {
	results := make(chan error, 100)
	guard := q.program.Guard(idempotency.NewInMemoryStore())
	guard.MaxAttempts = 100
	guard.Observe = func(_ context.Context, e idempotency.Event) { results <- e.Err }
	stop = Start(t, func(ctx context.Context) error {
		return q.program.Consume(ctx, guard, func(context.Context, string) error {
			if failures--; failures >= 0 {
				return errDeclined
			}
			return nil
		})
	})
	return func(errs ...error) {
		t.Helper()
		for _, want := range errs {
			if got := Receive(t, results); !errors.Is(got, want) {
				t.Fatalf("a delivery returned %v, want %v", got, want)
			}
		}
	}, stop
}

func (q queueSuite[M]) wantParked(t *testing.T, bodies ...string) {
	t.Helper()
	Eventually(t, "parked", func() []string { return q.Parked(t) }, bodies...)
}

func (q queueSuite[M]) headers(t *testing.T) {
	for _, body := range []string{"a", "reused"} {
		m := q.order("1", body)
		headers := amqp.Table{"bool": true, "int": int64(1), "byte": byte(1), "float": 1.5, "decimal": amqp.Decimal{Scale: 1, Value: 15},
			"time": time.Now(), "bytes": []byte{0xff}, "null": nil, "table": amqp.Table{"list": []any{int16(1), "a"}}, "CC": []any{"receipts"}}
		maps.Copy(headers, m.Headers)
		m.Headers, m.UserId, m.Expiration = headers, "guest", "600000"
		q.send(t, "orders", m)
	}
	want, _ := q.start(t, 0)
	want(nil, idempotency.ErrIDReused)
	var parked amqp.Delivery
	Eventually(t, "parked", func() []string {
		var err error
		parked, _, err = q.ch.Get("orders-parked", true)
		Must(t, err)
		return []string{string(parked.Body)}
	}, "reused")
	if parked.Expiration != "" || parked.DeliveryMode != amqp.Persistent || parked.Headers["table"] == nil {
		t.Errorf("parked as %+v, want it to last and to keep its headers", parked)
	}
	Eventually(t, "the producer's copies", func() []string { return q.Bodies(t, "receipts") }, "a", "reused")
}

// The orders come through a dead-letter exchange, which adds x-death.
func (q queueSuite[M]) redriven(t *testing.T) {
	q.Replace(t, "redrive", amqp.Table{"x-message-ttl": 0, "x-dead-letter-exchange": "", "x-dead-letter-routing-key": "orders"})
	q.send(t, "redrive", q.order("1", "a"))
	q.send(t, "redrive", q.order("1", "reused"))
	want, _ := q.start(t, 0)
	want(nil, idempotency.ErrIDReused)
	q.wantParked(t, "reused")
}

func (q queueSuite[M]) noQueues(t *testing.T) {
	for _, queue := range queues {
		q.Delete(t, queue)
	}
	want, _ := q.start(t, 0)
	Eventually(t, "consumers", func() []int {
		ch, err := q.conn.Channel()
		Must(t, err)
		defer ch.Close()
		queue, _ := ch.QueueDeclarePassive("orders", true, false, false, false, nil) // fails until it exists
		return []int{queue.Consumers}
	}, 1)
	q.Publish(t, "", "a")
	want(idempotency.ErrNoKey)
	q.wantParked(t, "a")
}

// The queue has no dead-letter exchange, so it deletes what reaches its limit.
func (q queueSuite[M]) deliveryLimit(t *testing.T) {
	q.Replace(t, "orders", amqp.Table{"x-queue-type": "quorum", "x-delivery-limit": 3})
	q.Publish(t, "1", "a")
	want, stop := q.start(t, 100)
	want(errDeclined, errDeclined, errDeclined, errDeclined, errDeclined)
	stop()                  // Watermill's subscriber can spend two deliveries on this
	want, _ = q.start(t, 0) // this delivery has x-delivery-count
	want(nil)
}

func (q queueSuite[M]) failedParking(t *testing.T, spoil, repair func()) {
	want, _ := q.start(t, 0)
	q.Publish(t, "1", "a")
	want(nil)
	spoil()
	q.Publish(t, "1", "reused")
	want(idempotency.ErrIDReused, idempotency.ErrIDReused)
	repair()
	q.wantParked(t, "reused")
}

// Such a queue goes, with its messages, when its consumer stops.
func (q queueSuite[M]) autoDelete(t *testing.T) {
	q.Delete(t, "orders")
	_, err := q.ch.QueueDeclare("orders", true, true, false, false, nil)
	Must(t, err)
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	err = q.program.Consume(ctx, q.program.Guard(idempotency.NewInMemoryStore()), nil)
	if err == nil || !strings.Contains(err.Error(), "auto_delete") {
		t.Errorf("got the error %v, want one about auto_delete", err)
	}
}

// A program that read a stream would seem to work, and skip what arrived while it was down.
func (q queueSuite[M]) stream(t *testing.T) {
	q.Replace(t, "orders", amqp.Table{"x-queue-type": "stream"})
	ctx, cancel := context.WithTimeout(t.Context(), 2*RetryDelay)
	defer cancel()
	result := make(chan error, 1)
	go func() {
		result <- q.program.Consume(ctx, q.program.Guard(idempotency.NewInMemoryStore()), func(context.Context, string) error {
			t.Error("the program read the stream")
			return nil
		})
	}()
	for ; len(result) == 0; time.Sleep(RetryDelay / 8) {
		q.Publish(t, "1", "a")
	}
	if err := <-result; err != nil && !strings.Contains(err.Error(), "stream") {
		t.Errorf("got the error %v, want one about streams", err)
	}
}
