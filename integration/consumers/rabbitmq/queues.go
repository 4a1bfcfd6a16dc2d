package main

import (
	"fmt"
	"strings"

	amqp "github.com/rabbitmq/amqp091-go"
)

// A stream would skip what arrives while no consumer runs. It refuses this
// argument, which changes nothing on other queues.
var noStreams = amqp.Table{"x-priority": 0}

// declare creates a quorum queue, unless a durable queue of any type has the name.
func declare(conn *amqp.Connection, queue string) error {
	ch, err := conn.Channel()
	if err != nil {
		return err
	}
	defer ch.Close()
	args := amqp.Table{"x-queue-type": "quorum"}
	if queue == "orders" { // crashes can reach the broker's delivery limit
		args["x-dead-letter-exchange"], args["x-dead-letter-routing-key"] = "", "orders-parked"
		args["x-dead-letter-strategy"], args["x-overflow"] = "at-least-once", "reject-publish"
	}
	_, err = ch.QueueDeclare(queue, true, false, false, false, args)
	if err != nil && strings.Contains(err.Error(), "inequivalent arg 'x-") {
		return nil
	}
	return err
}

// publish returns nil only once the queue has the message.
func publish(conn *amqp.Connection, queue string, m amqp.Publishing) error {
	ch, err := conn.Channel() // its own, since a refusal can close it
	if err != nil {
		return err
	}
	defer ch.Close()
	if err := ch.Confirm(false); err != nil {
		return err
	}
	returned := ch.NotifyReturn(make(chan amqp.Return, 1))
	delete(m.Headers, "CC") // would route it to other queues too
	m.DeliveryMode = amqp.Persistent
	confirmation, err := ch.PublishWithDeferredConfirm("", queue, true, false, m)
	if err != nil {
		return err
	}
	// With no such queue, RabbitMQ returns the message and then confirms it.
	if !confirmation.Wait() || len(returned) > 0 {
		return fmt.Errorf("the queue %q is missing, or refused the message", queue)
	}
	return nil
}
