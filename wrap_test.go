package idempotency_test

import (
	"bytes"
	"context"
	"fmt"
	"log/slog"
	"runtime"
	"runtime/debug"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/idempotency/idempotency"
)

func TestOnlySuccessIsRemembered(t *testing.T) {
	eachStore(t, func(t *testing.T, store idempotency.Store) {
		s := &script{results: []error{errBoom, errPanic}}
		h := idempotency.Wrap(store, s.handle)
		wantEqual(t, "the handler's own error", h(t.Context(), message("a")), errBoom)
		wantResults(t, h, "a", errPanic)
		wantEqual(t, "seen after failures", seen(t, store, "a"), false)
		wantResults(t, h, "a", nil, nil)
		wantEqual(t, "runs", s.runs, 3)
		wantEqual(t, "seen", seen(t, store, "a"), true)

		wantIs(t, store.Forget(t.Context(), "a"), nil)
		wantResults(t, h, "a", nil)
		wantEqual(t, "runs after Forget", s.runs, 4)
	})
}

func TestGoexitReleasesTheClaim(t *testing.T) {
	eachStore(t, func(t *testing.T, store idempotency.Store) {
		runs := 0
		h := guard{Store: store, Wait: -1}.Wrap(func(context.Context, envelope) error {
			if runs++; runs == 1 {
				runtime.Goexit()
			}
			return nil
		})
		start(t.Context(), h, "a")
		wantResults(t, h, "a", nil)
		wantEqual(t, "runs", runs, 2)
	})
}

func TestMessagesWithNoIDAlwaysRun(t *testing.T) {
	eachStore(t, func(t *testing.T, store idempotency.Store) {
		var s script
		wantResults(t, idempotency.Wrap(store, s.handle), "", nil, nil)
		wantEqual(t, "runs", s.runs, 2)
		wantEqual(t, "seen", seen(t, store, ""), false)
	})
}

func TestConcurrentCopiesWaitForTheRun(t *testing.T) {
	eachStore(t, func(t *testing.T, store idempotency.Store) {
		results := make(chan error)
		h := idempotency.Wrap(store, gated(results))
		first := start(t.Context(), h, "a")
		var copies []<-chan error
		for range 63 {
			copies = append(copies, start(t.Context(), h, "a"))
		}
		results <- errBoom
		wantIs(t, <-first, errBoom)
		time.Sleep(time.Second)
		for _, c := range copies {
			wantEqual(t, "results before any success", len(c), 0)
		}
		results <- nil // to the copy that took over; a third run would block for ever
		for _, c := range copies {
			wantIs(t, <-c, nil)
		}
	})
}

func TestWaitingEnds(t *testing.T) {
	for _, c := range []struct {
		name                string
		wait, timeout, want time.Duration
	}{
		{"by default", 0, time.Hour, 22500 * time.Millisecond},
		{"after Wait", time.Second, time.Hour, time.Second},
		{"at once", -1, time.Hour, 0},
		{"with the context", 0, 3 * time.Second, 3 * time.Second},
	} {
		t.Run(c.name, func(t *testing.T) {
			eachStore(t, func(t *testing.T, store idempotency.Store) {
				results := make(chan error)
				h := guard{Store: store, Wait: c.wait}.Wrap(gated(results))
				owner := start(t.Context(), h, "a")
				ctx, cancel := context.WithTimeout(t.Context(), c.timeout)
				defer cancel()
				began := time.Now()
				err := h(ctx, message("a"))
				if wantIs(t, err, idempotency.ErrInFlight); ctx.Err() != nil {
					wantIs(t, err, context.DeadlineExceeded)
				}
				wantEqual(t, "time waited", time.Since(began), c.want)
				results <- nil
				wantIs(t, <-owner, nil)
			})
		})
	}
}

func TestWrappingTwiceIsNamed(t *testing.T) {
	eachCountingStore(t, func(t *testing.T, store idempotency.Store) {
		err := idempotency.Wrap(store, idempotency.Wrap(store, succeed))(t.Context(), message("a"))
		wantIs(t, err, idempotency.ErrInFlight)
		wantEqual(t, "the text names it", strings.Contains(err.Error(), "wrapped twice"), true)
		wantEqual(t, "seen", seen(t, store, "a"), false)
	})
}

func TestForgetAndPurgeLeaveARunningClaim(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store, results := idempotency.NewInMemoryStore(), make(chan error)
		h := guard{Store: store, Wait: -1}.Wrap(gated(results))
		owner := start(t.Context(), h, "a")
		wantIs(t, store.Forget(t.Context(), "a"), nil)
		store.Purge()
		wantResults(t, h, "a", idempotency.ErrInFlight)
		results <- nil
		wantIs(t, <-owner, nil)
		wantEqual(t, "seen", seen(t, store, "a"), true)
	})
}

func TestRememberDuringARunStands(t *testing.T) {
	eachCountingStore(t, func(t *testing.T, store idempotency.Store) {
		results := make(chan error)
		h := idempotency.Wrap(store, gated(results))
		owner, waiter := start(t.Context(), h, "a"), start(t.Context(), h, "a")
		wantIs(t, store.Remember(t.Context(), "a"), nil)
		wantIs(t, <-waiter, nil)
		results <- errBoom
		wantIs(t, <-owner, errBoom)
		wantEqual(t, "seen", seen(t, store, "a"), true)
	})
}

func TestEndingSurvivesTheContext(t *testing.T) {
	for _, result := range []error{nil, errBoom} {
		eachStore(t, func(t *testing.T, store idempotency.Store) {
			ctx, cancel := context.WithCancel(t.Context())
			defer cancel()
			h := guard{Store: store, Wait: -1}.Wrap(func(context.Context, envelope) error { cancel(); return result })
			wantIs(t, h(ctx, message("a")), result)
			wantEqual(t, "seen", seen(t, store, "a"), result == nil)
			wantResults(t, h, "a", result)
		})
	}
}

func TestPlainStoreIsAskedOnce(t *testing.T) {
	store := &plainStore{seenErr: errBoom}
	var s script
	var j journal
	h := guard{Store: store, Observe: j.observe}.Wrap(s.handle)
	wantIs(t, h(t.Context(), message("a")), idempotency.ErrUnavailable, errBoom)
	wantEqual(t, "runs", s.runs, 0)

	store.seenErr, store.rememberErr = nil, errBoom
	wantResults(t, h, "a", nil)
	wantIs(t, j.last.Err, errBoom)
	wantEqual(t, "events", j.String(), "a unavailable 0, a unrecorded 1")
	wantEqual(t, "calls of Seen", store.seens.Load(), 2)
	wantEqual(t, "calls of Remember", store.remembers.Load(), 1)
}

func TestFailedRecordIsLoggedWithoutObserve(t *testing.T) {
	var log bytes.Buffer
	defer slog.SetDefault(slog.Default())
	slog.SetDefault(slog.New(slog.NewTextHandler(&log, nil)))
	wantResults(t, idempotency.Wrap(&plainStore{rememberErr: errBoom}, succeed), "a\nb", nil)
	if text := log.String(); !strings.Contains(text, `key="a\nb"`) || !strings.Contains(text, "boom") {
		t.Errorf("the log has %q", text)
	}
}

func TestKeyIsReadBeforeTheHandler(t *testing.T) {
	store, m := idempotency.NewInMemoryStore(), message("a")
	h := idempotency.Wrap(store, func(_ context.Context, m *envelope) error { m.Meta.ID = "b"; return nil })
	wantIs(t, h(t.Context(), &m), nil)
	wantEqual(t, "a is seen", seen(t, store, "a"), true)
	wantEqual(t, "b is seen", seen(t, store, "b"), false)
}

// keyOf returns the key that the default finds in m.
func keyOf[M any](t *testing.T, m M) string {
	var j journal
	g := idempotency.Guard[M]{Store: idempotency.NewInMemoryStore(), Observe: j.observe}
	wantIs(t, g.Wrap(func(context.Context, M) error { return nil })(t.Context(), m), nil)
	wantEqual(t, "outcome", j.last.Outcome, idempotency.Ran)
	return j.last.Key
}

func TestMessageShapes(t *testing.T) {
	type (
		id       string
		embedded struct {
			n int
			envelope
		}
		embeddedPointer struct {
			n int
			*envelope
		}
		metaPointer  struct{ Meta *meta }
		embeddedMeta struct {
			Meta struct {
				n byte
				*meta
			}
		}
		namedID struct{ Meta struct{ ID id } }
	)
	m := message("a")
	var deep embeddedMeta
	deep.Meta.n, deep.Meta.meta = 1, &m.Meta
	for i, key := range []string{
		keyOf(t, m), keyOf(t, &m), keyOf(t, embedded{1, m}), keyOf(t, &embeddedPointer{1, &m}),
		keyOf(t, metaPointer{&m.Meta}), keyOf(t, deep), keyOf(t, namedID{struct{ ID id }{"a"}}),
	} {
		wantEqual(t, fmt.Sprint("key of shape ", i), key, "a")
	}
	for i, key := range []string{
		keyOf(t, (*envelope)(nil)), keyOf(t, embeddedPointer{}), keyOf(t, &metaPointer{}), keyOf(t, embeddedMeta{}),
	} {
		wantEqual(t, fmt.Sprint("key of nil shape ", i), key, "")
	}
}

func TestMistakesPanicAtRegistration(t *testing.T) {
	store := idempotency.NewInMemoryStore()
	fingerprint := func(envelope) string { return "x" }
	for _, c := range []struct {
		want     string
		register func()
	}{
		{"store is nil", func() { idempotency.Wrap(nil, succeed) }},
		{"store is nil", func() { idempotency.Wrap((*idempotency.InMemoryStore)(nil), succeed) }},
		{"handler is nil", func() { idempotency.Wrap(store, handler(nil)) }},
		{"handler is nil", func() { guard{Store: store}.WrapBatch(nil) }},
		{"handler is nil", func() { guard{Store: store}.WrapEach(nil) }},
		{"set Guard.Key", func() { keyOf(t, []byte{}) }},
		{"set Guard.Key", func() { keyOf[fmt.Stringer](t, nil) }},
		{"set Guard.Key", func() { keyOf(t, struct{ Meta struct{ ID float64 } }{}) }},
		{"set Guard.Key", func() { keyOf(t, struct{ Meta map[string]string }{}) }},
		{"TTL -1ns", func() { idempotency.Wrap(&idempotency.InMemoryStore{TTL: -1}, succeed) }},
		{"MaxIDs -1", func() { idempotency.Wrap(&idempotency.InMemoryStore{MaxIDs: -1}, succeed) }},
		{"Lease", func() { guard{Store: store, Lease: -1}.Wrap(succeed) }},
		{"MaxAttempts", func() { guard{Store: store, MaxAttempts: -1}.Wrap(succeed) }},
		{"MaxAttempts", func() { guard{Store: &plainStore{}, MaxAttempts: 1}.Wrap(succeed) }},
		{"Fingerprint", func() { guard{Store: &plainStore{}, Fingerprint: fingerprint}.Wrap(succeed) }},
	} {
		wantText(t, panicOf(c.register), c.want)
	}
}

func TestDeliveriesDoNotAllocate(t *testing.T) {
	if build, _ := debug.ReadBuildInfo(); slices.Contains(build.Settings, debug.BuildSetting{Key: "-race", Value: "true"}) {
		t.Skip("the race detector makes sync.Pool drop values")
	}
	for name, id := range map[string]string{
		"uuid": "0f8fad5b-d9cb-469f-a165-7086%08x", "text": "orders/3/%d", "hex": "%064x", "long": "%0300d",
	} {
		for setting, g := range map[string]guard{
			"defaults": {},
			"hooks": {
				Key:         func(m envelope) string { return m.Meta.ID },
				Fingerprint: func(envelope) string { return "a fingerprint that is longer than a stack buffer" },
				Observe:     func(context.Context, idempotency.Event) {},
				OnDuplicate: succeed,
				MaxAttempts: 1,
				DeadLetter:  func(context.Context, envelope, error) error { return nil },
			},
		} {
			g.Store = idempotency.NewInMemoryStore()
			h, ms := g.Wrap(succeed), make([]envelope, 10_001)
			for i := range ms {
				ms[i] = message(fmt.Sprintf(id, i))
			}
			// The mean is rounded down, which leaves out growth.
			allocs := testing.AllocsPerRun(len(ms)-1, func() {
				deliverAll(t, h, ms[:1])
				deliverAll(t, h, ms[:1])
				ms = ms[1:]
			})
			wantEqual(t, "allocations for "+name+" with "+setting, allocs, 0)
		}
	}
}
