package idempotency_test

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"testing"
	"time"

	"github.com/idempotency/idempotency"
)

var (
	errOutage   = fmt.Errorf("the bank is closed: %w", idempotency.ErrTransient)
	errHopeless = fmt.Errorf("no such account: %w", idempotency.ErrPoison)
)

func TestTransientErrorIsNoAttempt(t *testing.T) {
	eachWrapper(t, eachStore, func(t *testing.T, store idempotency.Store, wrap wrapping) {
		var j journal
		var box letterbox
		g := guard{Store: store, DeadLetter: box.take, Observe: j.observe}
		if _, plain := store.(*plainStore); !plain {
			g.MaxAttempts = 2
		}
		results := []error{errOutage, errOutage, errBoom, errOutage, errOutage, nil}
		wantResults(t, wrap.around(g, (&script{results: results}).handle), "a", results...)
		wantEqual(t, "events", j.String(), "a failed 1, a failed 1, a failed 1, a failed 2, a failed 2, a ran 2")
		wantEqual(t, "dead letters", len(box.causes), 0)
	})
}

func TestTransientErrorSplitsNoBatch(t *testing.T) {
	eachCountingStore(t, func(t *testing.T, store idempotency.Store) {
		var got calls
		g := guard{Store: store, MaxAttempts: 1, DeadLetter: new(letterbox).take}
		wantBatch(t, g.WrapBatch(func(context.Context, []envelope) (int, error) { return 0, errOutage }), "a b c", 0, errOutage)
		wantBatch(t, g.WrapBatch(got.handle), "a b c", 3, nil)
		wantEqual(t, "calls", got.String(), "a b c")
	})
}

func TestPoisonIsPassedOnWithoutDeadLetter(t *testing.T) {
	eachWrapper(t, eachStore, func(t *testing.T, store idempotency.Store, wrap wrapping) {
		err := wrap.around(guard{Store: store}, (&script{results: []error{errHopeless}}).handle)(t.Context(), message("a"))
		wantIs(t, err, errHopeless)
		wantEqual(t, "permanent", idempotency.Permanent(err), true)
		wantEqual(t, "seen", seen(t, store, "a"), false)
	})
}

func TestPoisonIsParkedAtOnce(t *testing.T) {
	for _, id := range []string{"a", ""} {
		for _, cause := range []error{errHopeless, errors.Join(errOutage, errHopeless)} {
			eachWrapper(t, eachStore, func(t *testing.T, store idempotency.Store, wrap wrapping) {
				var j journal
				var box letterbox
				h := wrap.around(guard{Store: store, DeadLetter: box.take, Observe: j.observe}, (&script{results: []error{cause}}).handle)
				wantResults(t, h, id, nil, nil) // the second is a redrive
				wantEqual(t, "events", j.String(), id+" dead_lettered 1, "+id+" ran 1")
				wantIs(t, errors.Join(box.causes...), cause)
			})
		}
	}
}

func TestPoisonThatCannotBeParkedIsRedelivered(t *testing.T) {
	eachWrapper(t, eachStore, func(t *testing.T, store idempotency.Store, wrap wrapping) {
		box := letterbox{script: script{results: []error{errDown}}}
		h := wrap.around(guard{Store: store, DeadLetter: box.take}, func(context.Context, envelope) error { return errHopeless })
		err := h(t.Context(), message("a"))
		wantIs(t, err, errDown)
		wantEqual(t, "permanent", idempotency.Permanent(err), false)
		wantResults(t, h, "a", nil)
		wantEqual(t, "calls of DeadLetter", len(box.causes), 2)
	})
}

func TestInnerGuardsTroubleIsNoAttempt(t *testing.T) {
	eachWrapper(t, eachCountingStore, func(t *testing.T, store idempotency.Store, wrap wrapping) {
		results, innerStore := make(chan error, 1), &plainStore{seenErr: errDown}
		inner := guard{Store: innerStore, Wait: -1}.Wrap(gated(results))
		outer := wrap.around(guard{Store: store, MaxAttempts: 1}, inner)
		wantResults(t, outer, "a", idempotency.ErrUnavailable, idempotency.ErrUnavailable)

		innerStore.seenErr = nil
		owner := start(t.Context(), inner, "a")
		wantResults(t, outer, "a", idempotency.ErrInFlight, idempotency.ErrInFlight)
		results <- errBoom
		wantIs(t, <-owner, errBoom)

		results <- errBoom // the inner handler's own failure counts
		wantResults(t, outer, "a", errBoom, idempotency.ErrExhausted)
	})
}

func TestPanicInKeyOrFingerprintIsObservedAsAFailure(t *testing.T) {
	panics := func(envelope) string { panic(errPanic) }
	for _, c := range []struct {
		on func(*testing.T, func(*testing.T, idempotency.Store))
		g  guard
	}{{eachStore, guard{Key: panics}}, {eachCountingStore, guard{Fingerprint: panics}}} {
		eachWrapper(t, c.on, func(t *testing.T, store idempotency.Store, wrap wrapping) {
			var j journal
			c.g.Store, c.g.Observe = store, j.observe
			wantResults(t, wrap.around(c.g, succeed), "a", errPanic)
			wantEqual(t, "events", len(j.lines), 1)
			wantEqual(t, "outcome", j.last.Outcome, idempotency.Failed)
			wantText(t, j.last.Err, "panicked")
		})
	}
}

func TestPanicInKeyBlamesOnlyItsMessage(t *testing.T) {
	var j journal
	h := guard{Store: idempotency.NewInMemoryStore(), Observe: j.observe, Key: func(m envelope) string {
		if m.Meta.ID == "b" {
			panic(errPanic)
		}
		return m.Meta.ID
	}}.WrapBatch(new(calls).handle)
	wantBatch(t, h, "a b c", 0, errPanic)
	wantEqual(t, "events", j.String(), "a deferred 0,  failed 0,  deferred 0")
}

func TestPanickingClaimerIsAFailingOne(t *testing.T) {
	for how, die := range map[string]func(){"panic": func() { panic(errPanic) }, "Goexit": runtime.Goexit} {
		for method, want := range map[string]struct {
			err   error
			event string
		}{
			"Claim":  {idempotency.ErrUnavailable, "a unavailable 0"},
			"Renew":  {idempotency.ErrLeaseLost, "a failed 1"},
			"Finish": {nil, "a unrecorded 1"},
		} {
			t.Run(how+" in "+method, func(t *testing.T) {
				eachWrapper(t, onHookedClaimer, func(t *testing.T, store hookedStore, wrap wrapping) {
					var j journal
					store.before(func(_ context.Context, called string) error {
						if called == method {
							die()
						}
						return nil
					})
					h := wrap.around(guard{Store: store, Observe: j.observe}, func(ctx context.Context, _ envelope) error {
						return pause(ctx, time.Minute)
					})
					wantResults(t, h, "a", want.err)
					wantEqual(t, "events", j.String(), want.event)
				})
			})
		}
	}
}

// With a deadline, the store is called on another goroutine.
func TestPanickingPlainStoreLeavesNoClaim(t *testing.T) {
	for method, want := range map[string]error{"Seen": idempotency.ErrUnavailable, "Remember": nil} {
		t.Run(method, func(t *testing.T) {
			eachWrapper(t, onHookedPlain, func(t *testing.T, store hookedStore, wrap wrapping) {
				var s script
				h := wrap.around(guard{Store: store, Observe: new(journal).observe}, s.handle)
				store.before(func(_ context.Context, called string) error {
					if called == method {
						panic(errPanic)
					}
					return nil
				})
				wantIs(t, try(within(t, time.Minute), h, message("a")), want)
				store.before(nil)
				s.runs = 0
				wantResults(t, h, "a", nil, nil)
				wantEqual(t, "runs", s.runs, 1)
			})
		})
	}
}
