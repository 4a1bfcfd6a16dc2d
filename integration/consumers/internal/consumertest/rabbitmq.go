package consumertest

import (
	"testing"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/idempotency/idempotency/integration/internal/servers"
)

// RabbitMQ is the [Broker] of the programs that use one.
type RabbitMQ struct {
	URL string

	conn      *amqp.Connection
	ch        *amqp.Channel
	label     func(id string) amqp.Publishing
	queueType string // of the queues that Reset makes
	taken     map[string][]string
}

var queues = []string{"orders", "orders-parked", "receipts"}

// NewRabbitMQ starts a broker, which takes seconds, so a package's tests share one.
// label makes a message with the id where the program looks for it.
func NewRabbitMQ(t *testing.T, label func(id string) amqp.Publishing) *RabbitMQ {
	r := &RabbitMQ{URL: servers.For(t, servers.RabbitMQ).URL, label: label, queueType: "classic"}
	var err error
	r.conn, err = amqp.Dial(r.URL)
	Must(t, err)
	t.Cleanup(func() { r.conn.Close() })
	return r
}

// Reset implements [Broker].
func (r *RabbitMQ) Reset(t *testing.T) {
	// A channel remembers the type of a queue's name, and crashes if that changes.
	ch, err := r.conn.Channel()
	Must(t, err)
	t.Cleanup(func() { ch.Close() })
	Must(t, ch.Confirm(false))
	r.ch = ch
	for _, queue := range queues {
		r.Replace(t, queue, amqp.Table{"x-queue-type": r.queueType})
	}
	r.taken = map[string][]string{}
}

// Delete removes a queue.
func (r *RabbitMQ) Delete(t *testing.T, queue string) {
	_, err := r.ch.QueueDelete(queue, false, false, false)
	Must(t, err)
}

// Replace makes a queue afresh.
func (r *RabbitMQ) Replace(t *testing.T, queue string, args amqp.Table) {
	r.Delete(t, queue)
	_, err := r.ch.QueueDeclare(queue, true, false, false, false, args)
	Must(t, err)
}

// Publish implements [Broker].
func (r *RabbitMQ) Publish(t *testing.T, id, body string) { r.send(t, "orders", r.order(id, body)) }

func (r *RabbitMQ) order(id, body string) (m amqp.Publishing) {
	if id != "" {
		m = r.label(id)
	}
	m.Body = []byte(body)
	return m
}

func (r *RabbitMQ) send(t *testing.T, queue string, m amqp.Publishing) {
	confirmation, err := r.ch.PublishWithDeferredConfirm("", queue, false, false, m)
	if Must(t, err); !confirmation.Wait() {
		t.Fatalf("%s refused a message", queue)
	}
}

// Left implements [Broker].
func (r *RabbitMQ) Left(t *testing.T) int {
	queue, err := r.ch.QueueDeclarePassive("orders", true, false, false, false, nil)
	Must(t, err)
	return queue.Messages
}

// Parked implements [Broker].
func (r *RabbitMQ) Parked(t *testing.T) []string { return r.Bodies(t, "orders-parked") }

// Bodies returns all that has reached a queue since Reset.
func (r *RabbitMQ) Bodies(t *testing.T, queue string) []string {
	for {
		d, ok, err := r.ch.Get(queue, true)
		if Must(t, err); !ok {
			return r.taken[queue]
		}
		r.taken[queue] = append(r.taken[queue], string(d.Body))
	}
}
