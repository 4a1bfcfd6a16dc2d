// Command jetstream handles each message on the NATS subject "orders" once,
// one at a time or in fetched batches.
package main

import (
	"cmp"
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/idempotency/idempotency"
)

var retryDelay = 10 * time.Second

func main() {
	batch := flag.Bool("batch", false, "fetch messages in batches")
	if flag.Parse(); flag.NArg() != 1 {
		log.Fatal("usage: jetstream [-batch] NATS_URL")
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	guard := newGuard(idempotency.NewInMemoryStore()) // replicas need redisstore or sqlstore
	var err error
	if *batch {
		err = consumeBatches(ctx, flag.Arg(0), guard.WrapBatch(chargeAll))
	} else {
		err = consume(ctx, flag.Arg(0), guard.Wrap(charge))
	}
	if stop(); err != nil {
		log.Fatal(err)
	}
}

func charge(_ context.Context, m jetstream.Msg) error {
	_, err := fmt.Printf("charged %s\n", m.Data())
	return err
}

func newGuard(store idempotency.Store) idempotency.Guard[jetstream.Msg] {
	return idempotency.Guard[jetstream.Msg]{
		Store:       store,
		Key:         key,
		Fingerprint: func(m jetstream.Msg) string { return idempotency.Digest(m.Data()) },
		MaxAttempts: 5,
	}
}

func key(m jetstream.Msg) string {
	var position string
	if meta, err := m.Metadata(); err == nil {
		// A re-created stream counts from 1 again; the time tells the two apart.
		position = idempotency.Join("stream", meta.Stream, fmt.Sprint(meta.Sequence.Stream), fmt.Sprint(meta.Timestamp.UnixNano()))
	}
	return cmp.Or(idempotency.Join("producer", m.Headers().Get(jetstream.MsgIDHeader)), position)
}

func consume(ctx context.Context, url string, handle func(context.Context, jetstream.Msg) error) error {
	js, consumer, err := connect(ctx, url)
	if err != nil {
		return err
	}
	defer js.Conn().Close()
	work := context.WithoutCancel(ctx) // a signal lets the running handler finish
	// A buffered message's ack deadline would pass while it queues.
	running, err := consumer.Consume(func(m jetstream.Msg) { settle(work, js, m, handle(work, m)) }, jetstream.PullMaxMessages(1))
	if err != nil {
		return err
	}
	closed := running.Closed()
	defer context.AfterFunc(ctx, running.Drain)()
	if <-closed; ctx.Err() == nil {
		return errors.New("the consumer or its connection is gone")
	}
	return nil
}

// settle tells the server a message's result. If that fails, the ack deadline
// brings the message back.
func settle(ctx context.Context, js jetstream.JetStream, m jetstream.Msg, result error) {
	if result != nil {
		log.Printf("message %s: %v", key(m), result)
	}
	var err error
	switch {
	case result == nil:
		err = m.Ack()
	case idempotency.Permanent(result):
		err = park(ctx, js, m, result)
	default:
		err = m.NakWithDelay(retryDelay)
	}
	if err != nil {
		log.Printf("message %s: %v", key(m), err)
	}
}

func park(ctx context.Context, js jetstream.JetStream, m jetstream.Msg, cause error) error {
	header := nats.Header{"Error": {cause.Error()}, "Key": {key(m)}}
	for name, values := range m.Headers() {
		// Under its own name, a reused Nats-Msg-Id would have the server drop this copy.
		header["Original-"+name] = values
	}
	_, err := publishParked(ctx, js, header, m.Data())
	if errors.Is(err, nats.ErrMaxPayload) { // the body fitted once, so it fits alone
		var sequence uint64
		if sequence, err = publishParked(ctx, js, nil, m.Data()); err == nil {
			header.Set("Body-Sequence", fmt.Sprint(sequence))
			_, err = publishParked(ctx, js, header, nil)
		}
	}
	if err != nil {
		return err
	}
	return m.Ack()
}

func publishParked(ctx context.Context, js jetstream.JetStream, header nats.Header, data []byte) (sequence uint64, err error) {
	ack, err := js.PublishMsg(ctx, &nats.Msg{Subject: "orders-parked", Header: header, Data: data})
	if err != nil {
		return 0, err
	}
	if ack.Stream != "orders-parked" {
		return 0, fmt.Errorf("the subject orders-parked leads to the stream %s", ack.Stream)
	}
	return ack.Sequence, nil
}

// checkParking refuses a stream that would ack a parked message and drop it, or an earlier one.
func checkParking(ctx context.Context, js jetstream.JetStream) error {
	stream, err := js.Stream(ctx, "orders-parked")
	if err != nil {
		return err
	}
	c := stream.CachedInfo().Config
	if c.Retention == jetstream.InterestPolicy || c.MaxMsgsPerSubject > 0 && !c.DiscardNewPerSubject ||
		c.Discard == jetstream.DiscardOld && (c.MaxMsgs > 0 || c.MaxBytes > 0) {
		return errors.New("the stream orders-parked can drop messages: give it limits retention, and have it discard new ones when full")
	}
	return nil
}

func connect(ctx context.Context, url string) (js jetstream.JetStream, consumer jetstream.Consumer, err error) {
	conn, err := nats.Connect(url)
	if err != nil {
		return nil, nil, err
	}
	defer func() {
		if err != nil {
			conn.Close()
		}
	}()
	if js, err = jetstream.New(conn); err != nil {
		return nil, nil, err
	}
	for _, name := range []string{"orders", "orders-parked"} {
		_, err = js.CreateStream(ctx, jetstream.StreamConfig{Name: name})
		if err != nil && !errors.Is(err, jetstream.ErrStreamNameAlreadyInUse) {
			return nil, nil, err
		}
	}
	if err = checkParking(ctx, js); err != nil {
		return nil, nil, err
	}
	// No MaxDeliver: it would count store outages too, and then stop delivering.
	consumer, err = js.CreateOrUpdateConsumer(ctx, "orders", jetstream.ConsumerConfig{Durable: "billing"})
	return js, consumer, err
}
