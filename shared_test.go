package idempotency_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/model"
)

// These tests put the guard's leases and retries on a fake clock. The stores
// themselves are tested on real servers, in the integration module.

var errDown = errors.New("the store is down")

// flakyClaimer is the model store behind a bad network.
type flakyClaimer struct {
	model.Claimer
	latency        atomic.Int64 // of a reply, whatever the context says
	down           atomic.Bool
	lose           func() bool // the reply to a call that was applied
	trips, claimed atomic.Int64
}

func (s *flakyClaimer) call(ctx context.Context, claims []idempotency.Claim, apply func() error) error {
	ids := map[string]bool{}
	for _, c := range claims {
		ids[c.ID] = true
	}
	if _, bounded := ctx.Deadline(); !bounded || len(ids) != len(claims) || len(ids) == 0 || len(ids) > 500 {
		panic("the guard broke its side of the contract")
	}
	if s.trips.Add(1); s.down.Load() || ctx.Err() != nil {
		return errDown
	}
	err := apply()
	time.Sleep(time.Duration(s.latency.Load()))
	if s.lose != nil && s.lose() {
		return errDown
	}
	return err
}

func (s *flakyClaimer) Claim(ctx context.Context, claims []idempotency.Claim, lease time.Duration) error {
	s.claimed.Add(int64(len(claims)))
	return s.call(ctx, claims, func() error { return s.Claimer.Claim(ctx, claims, lease) })
}

func (s *flakyClaimer) Renew(ctx context.Context, claims []idempotency.Claim, lease time.Duration) error {
	return s.call(ctx, claims, func() error { return s.Claimer.Renew(ctx, claims, lease) })
}

func (s *flakyClaimer) Finish(ctx context.Context, claims []idempotency.Claim) error {
	return s.call(ctx, claims, func() error { return s.Claimer.Finish(ctx, claims) })
}

func (s *flakyClaimer) outage(length time.Duration) {
	s.down.Store(true)
	time.AfterFunc(length, func() { s.down.Store(false) })
}

func onClaimer(t *testing.T, test func(*testing.T, *flakyClaimer)) {
	synctest.Test(t, func(t *testing.T) {
		test(t, &flakyClaimer{})
		time.Sleep(time.Minute) // any goroutine that outlasts this fails the test
	})
}

func untilCancelled(ctx context.Context, _ envelope) error { <-ctx.Done(); return ctx.Err() }

func TestOutagesAreWaitedOut(t *testing.T) {
	onClaimer(t, func(t *testing.T, store *flakyClaimer) {
		var j journal
		h := guard{Store: store, MaxAttempts: 1, Observe: j.observe}.Wrap(func(ctx context.Context, _ envelope) error {
			store.outage(8 * time.Second) // across a renewal
			time.Sleep(20 * time.Second)
			store.outage(8 * time.Second) // across the record
			return ctx.Err()
		})
		store.outage(3 * time.Second)
		wantResults(t, h, "a", nil, nil)
		store.outage(time.Hour)
		wantIs(t, h(t.Context(), message("a")), idempotency.ErrUnavailable, errDown)
		wantEqual(t, "events", j.String(), "a ran 1, a skipped 0, a unavailable 0")
	})
}

func TestUnrecordedSuccessIsNotReleased(t *testing.T) {
	onClaimer(t, func(t *testing.T, store *flakyClaimer) {
		var j journal
		h := guard{Store: store, Observe: j.observe}.WrapBatch(func(context.Context, []envelope) (int, error) {
			store.outage(time.Hour)
			return 1, errBoom
		})
		wantBatch(t, h, "a b", 1, errBoom)
		wantEqual(t, "events", j.String(), "a unrecorded 1, b failed 1")
		store.Edit("a", func(r *model.Record) { wantEqual(t, "still owned", r.Token != 0, true) })
	})
}

func TestLostRepliesCostNoAttempt(t *testing.T) {
	onClaimer(t, func(t *testing.T, store *flakyClaimer) {
		store.lose = func() bool { return store.trips.Load()%2 == 1 }
		var j journal
		h := guard{Store: store, MaxAttempts: 2, Observe: j.observe}.Wrap((&script{results: []error{errBoom}}).handle)
		began := time.Now()
		wantResults(t, h, "a", errBoom, nil, nil)
		wantEqual(t, "events", j.String(), "a failed 1, a ran 2, a skipped 0")
		wantEqual(t, "no lease was waited for", time.Since(began) < time.Second, true)
	})
}

func TestHungCallDoesNotBlockItsLane(t *testing.T) {
	onClaimer(t, func(t *testing.T, store *flakyClaimer) {
		store.latency.Store(int64(50 * time.Second))
		result := start(t.Context(), idempotency.Wrap(store, succeed), "a")
		store.latency.Store(0)
		began := time.Now()
		wantIs(t, <-result, nil)
		wantEqual(t, "done within the lease", time.Since(began) < 5*time.Second, true)
	})
}

func TestLeaseIsRenewed(t *testing.T) {
	onClaimer(t, func(t *testing.T, store *flakyClaimer) {
		results := make(chan error)
		g := guard{Store: store, Lease: time.Second}
		owner := start(t.Context(), g.Wrap(gated(results)), "a")
		wantResults(t, g.Wrap(succeed), "a", idempotency.ErrInFlight, idempotency.ErrInFlight, idempotency.ErrInFlight, idempotency.ErrInFlight)
		results <- nil
		wantIs(t, <-owner, nil)
	})
}

func TestRenewalEndsALeaseAfterTheDeadline(t *testing.T) {
	onClaimer(t, func(t *testing.T, store *flakyClaimer) {
		results := make(chan error)
		g := guard{Store: store, Lease: time.Second, Wait: -1}
		ctx, cancel := context.WithTimeout(t.Context(), time.Millisecond)
		defer cancel()
		owner := start(ctx, g.Wrap(gated(results)), "a")
		time.Sleep(1500 * time.Millisecond)
		wantResults(t, g.Wrap(succeed), "a", idempotency.ErrInFlight)
		time.Sleep(600 * time.Millisecond)
		wantResults(t, g.Wrap(succeed), "a", nil)
		results <- errBoom
		wantIs(t, <-owner, errBoom)
		wantEqual(t, "seen", seen(t, store, "a"), true)
	})
}

func TestLostLeaseCancelsTheHandler(t *testing.T) {
	for name, c := range map[string]struct {
		spoil func(*flakyClaimer)
		after time.Duration
	}{
		"outage":       {func(s *flakyClaimer) { s.outage(20 * time.Second) }, 15 * time.Second},
		"hung renewal": {func(s *flakyClaimer) { s.latency.Store(int64(30 * time.Second)) }, 15 * time.Second},
		"taken over":   {func(s *flakyClaimer) { s.Edit("a", func(r *model.Record) { r.Token = 1 }) }, 5 * time.Second},
	} {
		t.Run(name, func(t *testing.T) {
			onClaimer(t, func(t *testing.T, store *flakyClaimer) {
				var box letterbox
				h := guard{Store: store, MaxAttempts: 1, DeadLetter: box.take}.Wrap(func(ctx context.Context, m envelope) error {
					began := time.Now()
					c.spoil(store)
					err := untilCancelled(ctx, m)
					wantIs(t, context.Cause(ctx), idempotency.ErrLeaseLost)
					wantEqual(t, "cancelled after", time.Since(began), c.after)
					return err
				})
				wantIs(t, h(t.Context(), message("a")), idempotency.ErrLeaseLost, context.Canceled)
				wantEqual(t, "dead letters", len(box.causes), 0)
			})
		})
	}
}

func TestLateClaimDoesNotRun(t *testing.T) {
	onClaimer(t, func(t *testing.T, store *flakyClaimer) {
		store.latency.Store(int64(200 * time.Millisecond))
		var got calls
		g := guard{Store: store, Lease: 100 * time.Millisecond}
		wantBatch(t, g.WrapBatch(got.handle), "a b", 0, idempotency.ErrUnavailable)
		wantEqual(t, "calls", got.String(), "")
	})
}

// crash runs a batch whose process is never heard from again.
func crash(t *testing.T, store *flakyClaimer, text string) {
	_, _ = guard{Store: store, Observe: new(journal).observe}.WrapBatch(func(context.Context, []envelope) (int, error) {
		store.outage(30 * time.Second)
		return 0, errBoom
	})(t.Context(), batch(text))
	time.Sleep(30 * time.Second)
}

func TestCrashesCount(t *testing.T) {
	onClaimer(t, func(t *testing.T, store *flakyClaimer) {
		crash(t, store, "a")
		crash(t, store, "b c")
		var got calls
		h := guard{Store: store, MaxAttempts: 1}.WrapBatch(got.handle)
		wantBatch(t, h, "b c d e a", 4, idempotency.ErrExhausted)
		wantEqual(t, "calls", got.String(), "b | c | d e")
	})
}

func TestClaimOfACallerWhoLeftIsReleased(t *testing.T) {
	onClaimer(t, func(t *testing.T, store *flakyClaimer) {
		store.latency.Store(int64(time.Second))
		var j journal
		h := guard{Store: store, MaxAttempts: 1, Wait: -1, Observe: j.observe}.Wrap(succeed)
		ctx, cancel := context.WithCancel(t.Context())
		result := start(ctx, h, "a")
		cancel()
		wantIs(t, <-result, idempotency.ErrUnavailable, context.Canceled)
		time.Sleep(2 * time.Second)
		wantResults(t, h, "a", nil)
		wantEqual(t, "events", j.String(), "a unavailable 0, a ran 1")
	})
}

// lateClaimer fails a Claim at once, and applies it after the delay.
type lateClaimer struct {
	model.Claimer
	delay time.Duration // for the next one only
}

func (s *lateClaimer) Claim(ctx context.Context, claims []idempotency.Claim, lease time.Duration) error {
	if s.delay == 0 {
		return s.Claimer.Claim(ctx, claims, lease)
	}
	late := slices.Clone(claims)
	time.AfterFunc(s.delay, func() { _ = s.Claimer.Claim(context.Background(), late, lease) })
	s.delay = 0
	return errDown
}

func TestClaimThatArrivesAfterItsReleaseCostsNoAttempt(t *testing.T) {
	for _, delay := range []time.Duration{time.Second, 14 * time.Second} {
		for wait, want := range map[time.Duration]string{-1: "a unavailable 0, a ran 1", 0: "a failed 1, a ran 2"} {
			synctest.Test(t, func(t *testing.T) {
				var j journal
				g := guard{Store: &lateClaimer{delay: delay}, MaxAttempts: 5, Wait: wait, Observe: j.observe}
				_ = g.Wrap(func(context.Context, envelope) error { return errDown })(t.Context(), message("a"))
				time.Sleep(delay + time.Millisecond)
				g.Wait = 0
				wantResults(t, g.Wrap(succeed), "a", nil)
				wantEqual(t, "events", j.String(), want)
			})
		}
	}
}

func TestFailureCountsAfterALostReplyAndAFailedRelease(t *testing.T) {
	onClaimer(t, func(t *testing.T, store *flakyClaimer) {
		store.lose = func() bool { return store.trips.Load() == 1 }
		h := guard{Store: store, MaxAttempts: 1}.Wrap(func(context.Context, envelope) error {
			store.outage(25 * time.Second) // outlasts the release
			return errBoom
		})
		wantResults(t, h, "a", errBoom)
		time.Sleep(time.Minute)
		wantResults(t, h, "a", idempotency.ErrExhausted)
	})
}

func TestConcurrentCallsShareRoundTrips(t *testing.T) {
	onClaimer(t, func(t *testing.T, store *flakyClaimer) {
		store.latency.Store(int64(time.Millisecond))
		var runs atomic.Int32
		h := idempotency.Wrap(store, func(context.Context, envelope) error { runs.Add(1); return nil })
		var wg sync.WaitGroup
		for i := range 2000 {
			wg.Go(func() { wantIs(t, h(t.Context(), message(fmt.Sprint(i/2))), nil) })
		}
		wg.Wait()
		wantEqual(t, "runs", runs.Load(), 1000)
		if trips := store.trips.Load(); trips > 40 {
			t.Errorf("2000 deliveries took %d round trips", trips)
		}
	})
}

// mute answers nothing about the id "b".
type mute struct{ model.Claimer }

func (s *mute) Claim(ctx context.Context, claims []idempotency.Claim, lease time.Duration) (err error) {
	for i := range claims {
		if claims[i].ID != "b" {
			err = s.Claimer.Claim(ctx, claims[i:i+1], lease)
		}
	}
	return err
}

func TestNoAnswerIsAnErrorForThatID(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var got calls
		wantBatch(t, guard{Store: &mute{}}.WrapBatch(got.handle), "a b c", 1, idempotency.ErrUnavailable)
		wantEqual(t, "calls", got.String(), "a")
	})
}

func TestLeavingDuringAPollIsInFlight(t *testing.T) {
	onClaimer(t, func(t *testing.T, store *flakyClaimer) {
		results := make(chan error)
		h := idempotency.Wrap(store, gated(results))
		owner := start(t.Context(), h, "a")
		store.latency.Store(int64(time.Second))
		ctx, cancel := context.WithTimeout(t.Context(), 1500*time.Millisecond)
		defer cancel()
		wantIs(t, h(ctx, message("a")), idempotency.ErrInFlight, context.DeadlineExceeded)
		results <- nil
		wantIs(t, <-owner, nil)
	})
}

func TestBatchFindsItsClaimsAfterAnOutage(t *testing.T) {
	for text, outage := range map[string]time.Duration{"a": 20 * time.Second, "a b c": 3 * time.Second} {
		onClaimer(t, func(t *testing.T, store *flakyClaimer) {
			store.lose = func() bool {
				if store.trips.Load() == 1 {
					store.outage(outage)
				}
				return store.down.Load()
			}
			began := time.Now()
			wantBatch(t, guard{Store: store, MaxAttempts: 1}.WrapBatch(new(calls).handle), text, len(batch(text)), nil)
			wantEqual(t, "no lease was waited for", time.Since(began) < outage+time.Second, true)
		})
	}
}

// A bubble's timers never fire once it has ended.
func TestLeasesAreWatchedAfterABubble(t *testing.T) {
	store := &flakyClaimer{}
	h := guard{Store: store, Lease: 200 * time.Millisecond, Wait: 200 * time.Millisecond}.Wrap(func(ctx context.Context, m envelope) error {
		if m.Meta.ID == "in the bubble" {
			return nil
		}
		store.down.Store(true)
		return untilCancelled(ctx, m)
	})
	synctest.Test(t, func(t *testing.T) { wantResults(t, h, "in the bubble", nil) })
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	wantIs(t, h(ctx, message("after it")), idempotency.ErrLeaseLost)
}
