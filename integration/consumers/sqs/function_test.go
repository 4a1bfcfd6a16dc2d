package main

import (
	"context"
	"errors"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/aws/aws-lambda-go/events"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/integration/consumers/internal/consumertest"
	"github.com/idempotency/idempotency/integration/internal/servers"
)

const standard, fifo = "orders", "orders.fifo"

// batch has a message for each letter, which is both its MessageId and its body.
func batch(queue, letters string) (event events.SQSEvent) {
	for _, id := range strings.Split(letters, "") {
		event.Records = append(event.Records, events.SQSMessage{MessageId: id, Body: id, EventSourceARN: "arn:aws:sqs:eu-west-1:000000000000:" + queue})
	}
	return event
}

// A rig is the function on a Redis of its own, behind a proxy.
type rig struct {
	*testing.T
	proxy   *servers.Proxy
	store   idempotency.Store
	timeout time.Duration
	faults  map[string]func(context.Context) error // by body, for its next run

	mu  sync.Mutex
	ran string
}

func newRig(t *testing.T) *rig {
	t.Parallel()
	server := servers.For(t, servers.Redis)
	proxy := servers.ProxyFor(t, server.Addr)
	store, err := openStore(server.Via(proxy))
	consumertest.Must(t, err)
	return &rig{T: t, proxy: proxy, store: store, timeout: time.Minute, faults: map[string]func(context.Context) error{}}
}

func (r *rig) handle(ctx context.Context, m events.SQSMessage) error {
	r.mu.Lock()
	fault := r.faults[m.Body]
	delete(r.faults, m.Body)
	r.ran += m.Body
	r.mu.Unlock()
	if fault != nil {
		return fault(ctx)
	}
	return nil
}

// invoke uses a new instance of the function each time, so only Redis remembers.
func (r *rig) invoke(event events.SQSEvent, partial bool) (named string, err error) {
	r.Helper()
	ctx, cancel := context.WithTimeout(r.Context(), r.timeout)
	defer cancel()
	response, err := newFunction(newGuard(r.store), r.handle, partial)(ctx, event)
	if ctx.Err() != nil {
		r.Error("the answer came after the invocation's deadline")
	}
	for _, failure := range response.BatchItemFailures {
		named += failure.ItemIdentifier
	}
	return named, err
}

// expect invokes the function, and checks every run so far and the failures named.
func (r *rig) expect(event events.SQSEvent, ran, named string) {
	r.Helper()
	got, err := r.invoke(event, true)
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.ran != ran || got != named || err != nil {
		r.Errorf("ran %q and named %q, with the error %v; want %q and %q", r.ran, got, err, ran, named)
	}
}

func fail(context.Context) error { return errors.New("declined") }

func onBothQueues(t *testing.T, test func(r *rig, queue string)) {
	t.Parallel()
	for _, queue := range []string{standard, fifo} {
		t.Run(queue, func(t *testing.T) { test(newRig(t), queue) })
	}
}

func TestStandardQueueNamesOnlyTheFailures(t *testing.T) {
	r := newRig(t)
	r.faults["b"] = fail
	r.faults["d"] = func(context.Context) error { panic("nil map") }
	r.expect(batch(standard, "abcde"), "abcde", "bd")
	r.expect(batch(standard, "abcde"), "abcde"+"bd", "")
	r.expect(batch(standard, ""), "abcde"+"bd", "")
}

func TestFIFOQueueStopsAtTheFirstFailure(t *testing.T) {
	r := newRig(t)
	r.faults["b"] = fail
	r.faults["d"] = func(context.Context) error { panic("nil map") }
	r.expect(batch(fifo, "abcde"), "ab", "bcde")
	r.expect(batch(fifo, "bcde"), "ab"+"bcd", "de")
	r.expect(batch(fifo, "abcde"), "ab"+"bcd"+"de", "")
}

func TestWithoutPartialFailuresTheWholeBatchFails(t *testing.T) {
	onBothQueues(t, func(r *rig, queue string) {
		r.faults["c"] = fail
		if _, err := r.invoke(batch(queue, "abc"), false); err == nil {
			r.Error("no error, so Lambda would delete the message that failed")
		}
		if _, err := r.invoke(batch(queue, "abc"), false); err != nil || r.ran != "abc"+"c" {
			r.Errorf("ran %q, with the error %v; want only c to run again", r.ran, err)
		}
	})
}

func TestProducersIDOutlivesTheMessageID(t *testing.T) {
	onBothQueues(t, func(r *rig, queue string) {
		event := batch(queue, "abc")
		for i, body := range []string{"x", "x", "y"} {
			event.Records[i].Body = body
			event.Records[i].MessageAttributes = map[string]events.SQSMessageAttribute{"id": {DataType: "String", StringValue: new("4711")}}
		}
		r.expect(event, "x", "c") // b is a second send, and c reuses the id
	})
}

func TestACopyRunningElsewhereIsNotDeleted(t *testing.T) {
	onBothQueues(t, func(r *rig, queue string) {
		r.faults["b"] = func(context.Context) error {
			r.timeout = margin + time.Second
			if queue == fifo {
				r.expect(batch(queue, "abc"), "b"+"a", "bc")
			} else {
				r.expect(batch(queue, "abc"), "b"+"ac", "b")
			}
			return nil
		}
		if named, err := r.invoke(batch(queue, "b"), true); named != "" || err != nil {
			r.Errorf("the first copy named %q, with the error %v", named, err)
		}
	})
}

func TestAnswersInTimeWhenTheHandlerIsSlow(t *testing.T) {
	onBothQueues(t, func(r *rig, queue string) {
		r.timeout = margin + time.Second
		r.faults["b"] = func(ctx context.Context) error {
			<-ctx.Done()
			return ctx.Err()
		}
		r.expect(batch(queue, "abc"), "ab", "bc")
		r.timeout = time.Minute
		r.expect(batch(queue, "abc"), "ab"+"bc", "")
	})
}

func TestAnswersInTimeWhenTheStoreHangsBeforeTheHandler(t *testing.T) {
	onBothQueues(t, func(r *rig, queue string) {
		r.timeout = margin + 200*time.Millisecond
		r.proxy.Vanish(true)
		r.expect(batch(queue, "abc"), "", "abc")
		r.proxy.Vanish(false)
		r.proxy.Reset()
		r.timeout = time.Minute
		r.expect(batch(queue, "abc"), "abc", "")
	})
}

func TestAnswersInTimeWhenTheStoreHangsAfterTheHandler(t *testing.T) {
	onBothQueues(t, func(r *rig, queue string) {
		r.timeout = margin + time.Second
		r.faults["b"] = func(context.Context) error {
			r.proxy.Vanish(true)
			return nil
		}
		r.faults["c"] = fail
		r.expect(batch(queue, "abc"), "abc", "c")
	})
}
