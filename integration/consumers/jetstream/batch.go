package main

import (
	"context"
	"errors"
	"time"

	"github.com/nats-io/nats.go/jetstream"
)

func chargeAll(ctx context.Context, ms []jetstream.Msg) (int, error) {
	for i, m := range ms {
		if err := charge(ctx, m); err != nil {
			return i, err
		}
	}
	return len(ms), nil
}

var errNotReached = errors.New("its batch stopped at an earlier message")

func consumeBatches(ctx context.Context, url string, handle func(context.Context, []jetstream.Msg) (int, error)) error {
	js, consumer, err := connect(ctx, url)
	if err != nil {
		return err
	}
	defer js.Conn().Close()
	work := context.WithoutCancel(ctx) // a signal lets the running batch finish
	for ctx.Err() == nil {
		batch, err := consumer.Fetch(100, jetstream.FetchMaxWait(250*time.Millisecond))
		if err != nil {
			return err
		}
		var ms []jetstream.Msg
		for m := range batch.Messages() {
			ms = append(ms, m)
		}
		n, err := handle(work, ms)
		for i, m := range ms {
			switch {
			case i < n:
				settle(work, js, m, nil)
			case i == n: // the error is this message's alone, and must not park the rest
				settle(work, js, m, err)
			default:
				settle(work, js, m, errNotReached)
			}
		}
		if err := batch.Error(); err != nil {
			return err
		}
	}
	return nil
}
