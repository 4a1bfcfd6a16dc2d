package consumertest

import (
	"testing"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/idempotency/idempotency/integration/internal/servers"
)

// RabbitMQ is the [Broker] of the programs that use one.
type RabbitMQ struct {
	URL string

	ch      *amqp.Channel
	declare func(*amqp.Channel) error
	label   func(id string) amqp.Publishing
	taken   map[string][]string
}

// NewRabbitMQ starts a broker. declare makes the program's queues, and label a
// message with the id where the program looks for it.
func NewRabbitMQ(t *testing.T, declare func(*amqp.Channel) error, label func(id string) amqp.Publishing) *RabbitMQ {
	r := &RabbitMQ{URL: servers.For(t, servers.RabbitMQ).URL, declare: declare, label: label}
	conn, err := amqp.Dial(r.URL)
	Must(t, err)
	t.Cleanup(func() { conn.Close() })
	r.ch, err = conn.Channel()
	Must(t, err)
	return r
}

// Reset implements [Broker].
func (r *RabbitMQ) Reset(t *testing.T) {
	for _, queue := range []string{"orders", "orders-parked", "receipts"} {
		_, err := r.ch.QueueDelete(queue, false, false, false)
		Must(t, err)
	}
	Must(t, r.declare(r.ch))
	r.taken = map[string][]string{}
}

// Publish implements [Broker].
func (r *RabbitMQ) Publish(t *testing.T, id, body string) {
	var m amqp.Publishing
	if id != "" {
		m = r.label(id)
	}
	m.Body = []byte(body)
	Must(t, r.ch.PublishWithContext(t.Context(), "", "orders", false, false, m))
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
