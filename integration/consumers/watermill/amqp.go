package main

import (
	"errors"
	"fmt"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/rabbitmq/amqp091-go"
)

// A marshaler reads headers of any type as text. The default one refuses all but
// strings, and RabbitMQ itself adds others, such as x-delivery-count and x-death.
type marshaler struct{ amqp.DefaultMarshaler }

func (m marshaler) Unmarshal(d amqp091.Delivery) (*message.Message, error) {
	if d.Acknowledger == nil { // the subscriber has read from a closed channel
		return nil, errors.New("the queue or its connection is gone")
	}
	text := amqp091.Table{}
	for name, value := range d.Headers {
		switch value := value.(type) {
		case nil:
		case []byte:
			text[name] = string(value)
		default:
			text[name] = fmt.Sprint(value)
		}
	}
	d.Headers = text
	return m.DefaultMarshaler.Unmarshal(d)
}

// A publisher fails unless the queue has the message. Watermill's own reports
// success when there is no such queue.
type publisher struct{ *amqp.ConnectionWrapper }

func (p publisher) Publish(queue string, messages ...*message.Message) error {
	for _, m := range messages {
		publishing, err := marshaler{}.Marshal(m)
		if err != nil {
			return err
		}
		delete(publishing.Headers, "x-death") // the broker cannot read it as text
		if err := publish(p.Connection(), queue, publishing); err != nil {
			return err
		}
	}
	return nil
}

// declared stops the subscriber from declaring its queue, which fails on any type but classic.
type declared struct{ amqp.DefaultTopologyBuilder }

func (*declared) BuildTopology(*amqp091.Channel, amqp.BuildTopologyParams, amqp.Config, watermill.LoggerAdapter) error {
	return nil
}
