package main

import (
	"context"
	"errors"
	"log"
	"strings"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/trace"

	"github.com/idempotency/idempotency"
)

// newObserver returns a Guard.Observe for the named consumer.
func newObserver(provider metric.MeterProvider, consumer string) (func(context.Context, idempotency.Event), error) {
	meter := provider.Meter("idempotency")
	messages, err := meter.Int64Counter("idempotency.messages",
		metric.WithUnit("{message}"), metric.WithDescription("Messages, by what became of them."))
	timing := func(name, description string) metric.Float64Histogram {
		h, failure := meter.Float64Histogram(name, metric.WithUnit("s"), metric.WithDescription(description),
			metric.WithExplicitBucketBoundaries(.001, .0025, .005, .01, .025, .05, .1, .25, .5, 1, 2.5, 5, 10, 30, 60))
		err = errors.Join(err, failure)
		return h
	}
	waited := timing("idempotency.wait.duration", "Time spent waiting for a running copy, or to try the store again.")
	inStore := timing("idempotency.store.duration", "Time spent in the store's calls.")
	inHandler := timing("idempotency.handler.duration", "Time spent in the handler.")
	if err != nil {
		return nil, err
	}

	// Never label a metric with the key or the error: each value makes a new series.
	name := attribute.String("consumer", consumer)
	byConsumer := metric.WithAttributes(name)
	byOutcome := map[idempotency.Outcome]metric.AddOption{}
	for o := idempotency.Deferred; o <= idempotency.Unavailable; o++ {
		byOutcome[o] = metric.WithAttributes(name, attribute.Stringer("outcome", o))
		messages.Add(context.Background(), 0, byOutcome[o]) // or an alert would miss the first one
	}

	return func(ctx context.Context, e idempotency.Event) {
		messages.Add(ctx, 1, byOutcome[e.Outcome])
		if e.Outcome != idempotency.Deferred {
			waited.Record(ctx, e.Waited.Seconds(), byConsumer)
			inStore.Record(ctx, e.InStore.Seconds(), byConsumer)
		}
		if e.Attempt > 0 {
			inHandler.Record(ctx, e.InHandler.Seconds(), byConsumer)
		}
		if e.Outcome == idempotency.Unrecorded { // a guard logs this only if it has no Observe
			log.Printf("%s: message %q may run again: %v", consumer, e.Key, e.Err)
		}
		if span := trace.SpanFromContext(ctx); span.IsRecording() {
			span.AddEvent("idempotency", trace.WithAttributes(append(describe(e), name)...))
		}
	}, nil
}

// describe mends invalid UTF-8, which a key may hold and an attribute may not.
func describe(e idempotency.Event) []attribute.KeyValue {
	attributes := []attribute.KeyValue{
		attribute.String("key", strings.ToValidUTF8(e.Key, "?")),
		attribute.Stringer("outcome", e.Outcome),
		attribute.Int("attempt", e.Attempt),
	}
	if e.Err != nil {
		attributes = append(attributes, attribute.String("error", strings.ToValidUTF8(e.Err.Error(), "?")))
	}
	return attributes
}
