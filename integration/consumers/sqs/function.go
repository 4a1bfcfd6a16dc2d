package main

import (
	"context"
	"fmt"
	"runtime/debug"
	"strings"
	"time"

	"github.com/aws/aws-lambda-go/events"

	"github.com/idempotency/idempotency"
)

type (
	handler  = func(context.Context, events.SQSMessage) error
	function = func(context.Context, events.SQSEvent) (events.SQSEventResponse, error)

	// A batcher handles messages, and returns those that must be delivered again.
	batcher = func(context.Context, []events.SQSMessage) []events.SQSMessage
)

// margin is kept back from the invocation's time. A delivery can take half a second
// past its deadline, and the rest is for sending the answer.
const margin = time.Second

// newFunction names the unfinished messages if partial is set, and otherwise fails
// the whole batch. Set it only if the event source mapping has
// ReportBatchItemFailures: without that, Lambda deletes the messages that are named.
func newFunction(guard idempotency.Guard[events.SQSMessage], handle handler, partial bool) function {
	standard, fifo := inAnyOrder(guard, handle), inOrder(guard, handle)
	return func(ctx context.Context, event events.SQSEvent) (response events.SQSEventResponse, _ error) {
		if deadline, ok := ctx.Deadline(); ok {
			var cancel context.CancelFunc
			ctx, cancel = context.WithDeadline(ctx, deadline.Add(-margin))
			defer cancel()
		}
		deliver := standard
		if len(event.Records) > 0 && strings.HasSuffix(event.Records[0].EventSourceARN, ".fifo") {
			deliver = fifo
		}
		unfinished := deliver(ctx, event.Records)
		if len(unfinished) > 0 && !partial {
			return response, fmt.Errorf("%d of %d messages are not finished", len(unfinished), len(event.Records))
		}
		for _, m := range unfinished {
			response.BatchItemFailures = append(response.BatchItemFailures, events.SQSBatchItemFailure{ItemIdentifier: m.MessageId})
		}
		return response, nil
	}
}

func inAnyOrder(guard idempotency.Guard[events.SQSMessage], handle handler) batcher {
	each := guard.WrapEach(func(ctx context.Context, ms []events.SQSMessage) []error {
		results := make([]error, len(ms))
		for i, m := range ms {
			results[i] = attempt(ctx, handle, m)
		}
		return results
	})
	return func(ctx context.Context, ms []events.SQSMessage) (unfinished []events.SQSMessage) {
		for i, err := range each(ctx, ms) {
			if err != nil {
				unfinished = append(unfinished, ms[i])
			}
		}
		return unfinished
	}
}

func inOrder(guard idempotency.Guard[events.SQSMessage], handle handler) batcher {
	batch := guard.WrapBatch(func(ctx context.Context, ms []events.SQSMessage) (int, error) {
		for i, m := range ms {
			if err := attempt(ctx, handle, m); err != nil {
				return i, err
			}
		}
		return len(ms), nil
	})
	return func(ctx context.Context, ms []events.SQSMessage) []events.SQSMessage {
		n, _ := batch(ctx, ms) // Observe has logged the error
		return ms[n:]
	}
}

// attempt makes a panic one message's failure. Passed on, it would leave the batch's
// earlier messages unrecorded, and they would run again.
func attempt(ctx context.Context, handle handler, m events.SQSMessage) (err error) {
	if ctx.Err() != nil {
		return fmt.Errorf("%w: no time was left to start: %w", idempotency.ErrTransient, ctx.Err())
	}
	defer func() {
		if p := recover(); p != nil {
			err = fmt.Errorf("panic: %v\n%s", p, debug.Stack())
		}
	}()
	return handle(ctx, m)
}
