package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"maps"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"
	"go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"

	"github.com/idempotency/idempotency"
)

// newGuard returns an observed guard, and a function that reads its metrics. A counter
// is under its name and labels, and a histogram under those with "count" and "sum".
func newGuard(t *testing.T) (idempotency.Guard[string], func() map[string]float64) {
	reader := metric.NewManualReader()
	observe, err := newObserver(metric.NewMeterProvider(metric.WithReader(reader)), "billing")
	if err != nil {
		t.Fatal(err)
	}
	guard := idempotency.Guard[string]{Store: idempotency.NewInMemoryStore(), Key: idempotency.KeyOf[string], RequireKey: true, Observe: observe}
	return guard, func() map[string]float64 {
		var collected metricdata.ResourceMetrics
		if err := reader.Collect(t.Context(), &collected); err != nil {
			t.Fatal(err)
		}
		series := map[string]float64{}
		for _, m := range collected.ScopeMetrics[0].Metrics {
			switch data := m.Data.(type) {
			case metricdata.Sum[int64]:
				for _, p := range data.DataPoints {
					series[m.Name+" "+encode(p.Attributes)] = float64(p.Value)
				}
			case metricdata.Histogram[float64]:
				for _, p := range data.DataPoints {
					series[m.Name+" "+encode(p.Attributes)+" count"] = float64(p.Count)
					series[m.Name+" "+encode(p.Attributes)+" sum"] = p.Sum
				}
			}
		}
		return series
	}
}

func encode(labels attribute.Set) string { return labels.Encoded(attribute.DefaultEncoder()) }

func outcome(name string) string { return "idempotency.messages consumer=billing,outcome=" + name }

func timing(name string) string { return "idempotency." + name + ".duration consumer=billing" }

func want(t *testing.T, got, want map[string]float64) {
	t.Helper()
	for name, value := range want {
		if v, ok := got[name]; !ok || v != value {
			t.Errorf("%s is %v (present: %v), want %v", name, v, ok, value)
		}
	}
}

func charge(_ context.Context, id string) error {
	if strings.HasPrefix(id, "bad") {
		return fmt.Errorf("the card of %s was declined", id)
	}
	return nil
}

func TestEveryOutcomeStartsAtZero(t *testing.T) {
	_, read := newGuard(t)
	zeros := map[string]float64{}
	for _, name := range strings.Fields("deferred ran skipped unrecorded dead_lettered failed refused in_flight unavailable") {
		zeros[outcome(name)] = 0
	}
	if got := read(); !maps.Equal(got, zeros) {
		t.Errorf("got %v, want %v", got, zeros)
	}
}

func TestOutcomesAreCounted(t *testing.T) {
	guard, read := newGuard(t)
	guard.MaxAttempts, guard.DeadLetter = 2, func(context.Context, string, error) error { return nil }
	handle := guard.Wrap(charge)
	for _, id := range []string{"a", "b", "a", "bad", "bad", ""} {
		_ = handle(t.Context(), id)
	}
	_, _ = guard.WrapBatch(func(_ context.Context, ids []string) (int, error) { return len(ids), nil })(t.Context(), []string{"", "c", "d"})
	want(t, read(), map[string]float64{
		outcome("ran"): 2, outcome("skipped"): 1, outcome("failed"): 1, outcome("dead_lettered"): 1, outcome("refused"): 2, outcome("deferred"): 2,
		timing("handler") + " count": 4, timing("wait") + " count": 7, timing("store") + " count": 7,
	})
}

func TestTimingsAreInSeconds(t *testing.T) {
	guard, read := newGuard(t)
	guard.Observe(t.Context(), idempotency.Event{Outcome: idempotency.Ran, Attempt: 1,
		Waited: 250 * time.Millisecond, InStore: 500 * time.Millisecond, InHandler: 2 * time.Second})
	want(t, read(), map[string]float64{timing("wait") + " sum": .25, timing("store") + " sum": .5, timing("handler") + " sum": 2})
}

func TestDeliveryPastItsDeadlineIsCounted(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		guard, read := newGuard(t)
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		_ = guard.Wrap(func(ctx context.Context, _ string) error { <-ctx.Done(); return ctx.Err() })(ctx, "a")
		want(t, read(), map[string]float64{outcome("failed"): 1, timing("handler") + " count": 1})
	})
}

func TestSeriesDoNotGrowWithIDs(t *testing.T) {
	guard, read := newGuard(t)
	handle := guard.Wrap(charge)
	_ = handle(t.Context(), "first")
	before := len(read())
	for i := range 100 {
		_ = handle(t.Context(), fmt.Sprint("good", i))
		_ = handle(t.Context(), fmt.Sprint("bad", i))
	}
	if got := read(); len(got) != before {
		t.Errorf("%d series grew to %v", before, got)
	}
}

func TestSpanGetsAnEventForEachMessage(t *testing.T) {
	guard, _ := newGuard(t)
	spans := tracetest.NewSpanRecorder()
	ctx, span := trace.NewTracerProvider(trace.WithSpanProcessor(spans)).Tracer("test").Start(t.Context(), "poll")
	handle := guard.Wrap(charge)
	for _, id := range []string{"a", "a", "bad\xff"} {
		_ = handle(ctx, id)
	}
	span.End()

	var got string
	for _, e := range spans.Ended()[0].Events() {
		got += e.Name + " " + encode(attribute.NewSet(e.Attributes...)) + "\n"
	}
	if want := `idempotency attempt=1,consumer=billing,key=a,outcome=ran
idempotency attempt=0,consumer=billing,key=a,outcome=skipped
idempotency attempt=1,consumer=billing,error=the card of bad? was declined,key=bad?,outcome=failed
`; got != want {
		t.Errorf("got the events\n%swant\n%s", got, want)
	}
}

func TestUnrecordedMessageIsLogged(t *testing.T) {
	var logged strings.Builder
	defer log.SetOutput(log.Writer())
	log.SetOutput(&logged)
	guard, _ := newGuard(t)
	guard.Observe(t.Context(), idempotency.Event{Key: "4711", Outcome: idempotency.Unrecorded, Err: errors.New("connection refused")})
	if got := logged.String(); !strings.Contains(got, `"4711" may run again: connection refused`) {
		t.Errorf("logged %q", got)
	}
}
