package idempotency_test

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/model"
)

// These tests are about slow stores and slow handlers, on a fake clock.

// A hookedStore calls a function before each method that a guard uses.
type hookedStore interface {
	idempotency.Store
	before(hook)
}

// A hook's error is the method's.
type hook func(ctx context.Context, method string) error

type hooks struct{ current atomic.Pointer[hook] }

func (h *hooks) before(f hook) { h.current.Store(&f) }

func (h *hooks) call(ctx context.Context, method string, apply func() error) error {
	if f := h.current.Load(); f != nil && *f != nil {
		if err := (*f)(ctx, method); err != nil {
			return err
		}
	}
	return apply()
}

type hookedClaimer struct {
	model.Claimer
	hooks
}

func (s *hookedClaimer) Claim(ctx context.Context, claims []idempotency.Claim, lease time.Duration) error {
	return s.call(ctx, "Claim", func() error { return s.Claimer.Claim(ctx, claims, lease) })
}

func (s *hookedClaimer) Renew(ctx context.Context, claims []idempotency.Claim, lease time.Duration) error {
	return s.call(ctx, "Renew", func() error { return s.Claimer.Renew(ctx, claims, lease) })
}

func (s *hookedClaimer) Finish(ctx context.Context, claims []idempotency.Claim) error {
	return s.call(ctx, "Finish", func() error { return s.Claimer.Finish(ctx, claims) })
}

type hookedPlain struct {
	idempotency.InMemoryStore
	hooks
}

func (s *hookedPlain) Seen(ctx context.Context, id string) (bool, error) {
	if err := s.call(ctx, "Seen", func() error { return nil }); err != nil {
		return false, err
	}
	return s.InMemoryStore.Seen(ctx, id)
}

func (s *hookedPlain) Remember(ctx context.Context, id string) error {
	return s.call(ctx, "Remember", func() error { return s.InMemoryStore.Remember(ctx, id) })
}

func onHooked(t *testing.T, name string, store hookedStore, test func(*testing.T, hookedStore)) {
	t.Run(name, func(t *testing.T) {
		synctest.Test(t, func(t *testing.T) {
			test(t, store)
			time.Sleep(5 * time.Minute) // any goroutine that outlasts this fails the test
		})
	})
}

func onHookedClaimer(t *testing.T, test func(*testing.T, hookedStore)) {
	onHooked(t, "claimer", &hookedClaimer{}, test)
}

func onHookedPlain(t *testing.T, test func(*testing.T, hookedStore)) {
	onHooked(t, "plain", &hookedPlain{}, test)
}

func eachHookedStore(t *testing.T, test func(*testing.T, hookedStore)) {
	onHookedClaimer(t, test)
	onHookedPlain(t, test)
}

func pause(ctx context.Context, length time.Duration) error {
	select {
	case <-ctx.Done():
		return ctx.Err()
	case <-time.After(length):
		return nil
	}
}

// answerIn makes a store slow, and deafFor also makes it ignore its context.
func answerIn(latency time.Duration) hook {
	return func(ctx context.Context, _ string) error { return pause(ctx, latency) }
}

func deafFor(latency time.Duration) hook {
	return func(context.Context, string) error { time.Sleep(latency); return nil }
}

func within(t *testing.T, limit time.Duration) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), limit)
	t.Cleanup(cancel)
	return ctx
}

func TestSlowStoreSlowsDeliveriesAndStopsNone(t *testing.T) {
	for _, work := range []time.Duration{0, time.Minute} {
		eachWrapper(t, eachHookedStore, func(t *testing.T, store hookedStore, wrap wrapping) {
			store.before(answerIn(4 * time.Second))
			var runs, ran atomic.Int32
			h := wrap.around(guard{Store: store, Observe: func(_ context.Context, e idempotency.Event) {
				if e.Outcome == idempotency.Ran {
					ran.Add(1)
				}
			}}, func(ctx context.Context, _ envelope) error { runs.Add(1); return pause(ctx, work) })
			var wg sync.WaitGroup
			for i := range 40 { // more than the client has room for
				wg.Go(func() { deliverAll(t, h, batch(fmt.Sprint(i, " ", i))) })
			}
			wg.Wait()
			wantEqual(t, "runs", runs.Load(), 40)
			wantEqual(t, "recorded runs", ran.Load(), 40)
		})
	}
}

func TestDarkStoreDoesNotOutlastTheDeadline(t *testing.T) {
	for name, c := range map[string]struct {
		dark   hook
		work   time.Duration
		result error
		event  string
	}{
		"in time":      {answerIn(10 * time.Second), 0, nil, "a unrecorded 1"},
		"deaf store":   {deafFor(10 * time.Second), 0, nil, "a unrecorded 1"},
		"late handler": {deafFor(10 * time.Second), 3 * time.Second, nil, "a unrecorded 1"},
		"failure":      {deafFor(10 * time.Second), 0, errBoom, "a failed 1"},
	} {
		t.Run(name, func(t *testing.T) {
			eachWrapper(t, eachHookedStore, func(t *testing.T, store hookedStore, wrap wrapping) {
				var j journal
				h := wrap.around(guard{Store: store, Observe: j.observe}, func(context.Context, envelope) error {
					time.Sleep(c.work)
					store.before(c.dark)
					return c.result
				})
				began := time.Now()
				wantIs(t, h(within(t, time.Second), message("a")), c.result)
				wantBetween(t, "the delivery", time.Since(began), 0, max(time.Second, c.work)+time.Second/2)
				wantEqual(t, "events", j.String(), c.event)

				store.before(nil)
				time.Sleep(time.Minute)
				wantEqual(t, "recorded in the background", seen(t, store, "a"), c.result == nil)
			})
		})
	}
}

func TestDarkStoreDoesNotOutlastABatchsDeadline(t *testing.T) {
	eachHookedStore(t, func(t *testing.T, store hookedStore) {
		h := guard{Store: store, Observe: new(journal).observe}.WrapEach(func(context.Context, []envelope) []error {
			store.before(deafFor(10 * time.Second))
			return nil
		})
		began := time.Now()
		wantIs(t, errors.Join(h(within(t, time.Second), traffic(600))...), nil)
		wantBetween(t, "the delivery", time.Since(began), time.Second, 3*time.Second/2)
	})
}

func TestDarkStoreDoesNotOutlastASplitBatchsDeadline(t *testing.T) {
	eachHookedStore(t, func(t *testing.T, store hookedStore) {
		var j journal
		h := guard{Store: store, OnDuplicate: succeed, Observe: j.observe}.WrapBatch(func(_ context.Context, ms []envelope) (int, error) {
			store.before(deafFor(10 * time.Second))
			return len(ms), nil
		})
		began := time.Now()
		_, err := h(within(t, time.Second), batch("a a b b c"))
		wantIs(t, err, context.DeadlineExceeded)
		wantBetween(t, "the delivery", time.Since(began), time.Second, 3*time.Second/2)
		wantEqual(t, "events", j.String(), "a unrecorded 1, a skipped 0, b deferred 0, b deferred 0, c deferred 0")
	})
}

func TestStoreThatIsDarkFromTheStartDoesNotOutlastTheDeadline(t *testing.T) {
	for _, dark := range []hook{answerIn(time.Hour), deafFor(time.Minute)} {
		eachWrapper(t, eachHookedStore, func(t *testing.T, store hookedStore, wrap wrapping) {
			store.before(dark)
			began := time.Now()
			err := wrap.around(guard{Store: store}, succeed)(within(t, time.Second), message("a"))
			wantIs(t, err, idempotency.ErrUnavailable, context.DeadlineExceeded)
			wantBetween(t, "the delivery", time.Since(began), time.Second, 3*time.Second/2)
		})
	}
}

func TestCancelledDeliveryWaitsForItsRecord(t *testing.T) {
	eachWrapper(t, eachHookedStore, func(t *testing.T, store hookedStore, wrap wrapping) {
		var j journal
		ctx, cancel := context.WithCancel(t.Context())
		h := wrap.around(guard{Store: store, Observe: j.observe}, func(context.Context, envelope) error {
			cancel()
			store.before(answerIn(3 * time.Second))
			return nil
		})
		wantIs(t, h(ctx, message("a")), nil)
		wantEqual(t, "events", j.String(), "a ran 1")
		store.before(nil)
		wantEqual(t, "seen", seen(t, store, "a"), true)
	})
}

func TestDrainingHandlerKeepsItsClaim(t *testing.T) {
	eachWrapper(t, eachStore, func(t *testing.T, store idempotency.Store, wrap wrapping) {
		var runs atomic.Int32
		h := wrap.around(guard{Store: store, Lease: time.Second, Wait: time.Minute}, func(context.Context, envelope) error {
			runs.Add(1)
			time.Sleep(5 * time.Second)
			return nil
		})
		ctx, cancel := context.WithCancel(t.Context())
		owner := start(ctx, h, "a")
		cancel()
		wantResults(t, h, "a", nil)
		wantIs(t, <-owner, nil)
		wantEqual(t, "runs", runs.Load(), 1)
	})
}

func wantBetween(t *testing.T, what string, got, least, most time.Duration) {
	t.Helper()
	if got < least || got > most {
		t.Errorf("%s took %v, want %v to %v", what, got, least, most)
	}
}

func times(e idempotency.Event) string {
	return fmt.Sprintf("waited %v, store %v, handler %v", e.Waited, e.InStore, e.InHandler)
}

func TestEventTimesTheStoreAndTheHandler(t *testing.T) {
	eachWrapper(t, eachHookedStore, func(t *testing.T, store hookedStore, wrap wrapping) {
		store.before(answerIn(10 * time.Millisecond))
		var j journal
		h := wrap.around(guard{Store: store, Observe: j.observe}, func(ctx context.Context, _ envelope) error { return pause(ctx, time.Minute) })
		wantResults(t, h, "a", nil)
		wantEqual(t, "a run", times(j.last), "waited 0s, store 20ms, handler 1m0s")
		wantResults(t, h, "a", nil)
		wantEqual(t, "a duplicate", times(j.last), "waited 0s, store 10ms, handler 0s")
	})
}

func TestEventTimesTheWaitForACopy(t *testing.T) {
	eachWrapper(t, eachStore, func(t *testing.T, store idempotency.Store, wrap wrapping) {
		events := make(chan idempotency.Event, 2)
		s := script{results: []error{errPanic}}
		g := guard{Store: store, Observe: func(_ context.Context, e idempotency.Event) { events <- e }}
		h := wrap.around(g, func(ctx context.Context, m envelope) error { time.Sleep(3 * time.Second); return s.handle(ctx, m) })
		began, owner := time.Now(), start(t.Context(), h, "a")
		wantResults(t, h, "a", nil)
		waited := time.Since(began) - 3*time.Second
		wantIs(t, <-owner, errPanic)
		wantBetween(t, "the wait", waited, 3*time.Second, 4*time.Second)
		wantEqual(t, "the panic", times(<-events), "waited 0s, store 0s, handler 3s")
		wantEqual(t, "the copy", times(<-events), fmt.Sprintf("waited %v, store 0s, handler 3s", waited))
	})
}

func TestEventTimesTheWaitForTheStore(t *testing.T) {
	eachWrapper(t, onClaimer, func(t *testing.T, store *flakyClaimer, wrap wrapping) {
		var j journal
		store.latency.Store(int64(10 * time.Millisecond))
		store.outage(3 * time.Second)
		began := time.Now()
		wantResults(t, wrap.around(guard{Store: store, Observe: j.observe}, succeed), "a", nil)
		wantEqual(t, "times", times(j.last), fmt.Sprintf("waited %v, store 20ms, handler 0s", time.Since(began)-20*time.Millisecond))
	})
}

func TestBatchSharesItsTimes(t *testing.T) {
	eachStore(t, func(t *testing.T, store idempotency.Store) {
		var spent []time.Duration
		g := guard{Store: store, Observe: func(_ context.Context, e idempotency.Event) { spent = append(spent, e.InHandler) }}
		c := literals(func(ctx context.Context, _ envelope) error { return pause(ctx, time.Second) })
		wantBatch(t, g.WrapBatch(c.batch), "a b a", 3, nil)
		wantEach(t, g.WrapEach(c.each), "a c", nil, nil)
		wantEqual(t, "in the handler", fmt.Sprint(spent), "[2s 2s 0s 0s 1s]")
	})
}
