package idempotency_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/idempotency/idempotency"
)

type eachHandler = func(context.Context, []envelope) []error

// each is handle for WrapEach: it fails each id "bad", and goes on.
func (c *calls) each(ctx context.Context, ms []envelope) []error {
	results := oneByOne(ctx, func(_ context.Context, m envelope) error {
		return map[string]error{"bad": errBoom, "hopeless": idempotency.ErrPoison, "later": idempotency.ErrTransient}[m.Meta.ID]
	}, ms)
	_, _ = c.handle(ctx, ms)
	return results
}

func wantEach(t *testing.T, h eachHandler, text string, want ...error) {
	t.Helper()
	ms := batch(text)
	if got := h(t.Context(), ms); !slices.EqualFunc(got, want, errors.Is) {
		t.Errorf("the batch %q returned %v, want %v", text, got, want)
	}
	wantEqual(t, "the caller's slice", fmt.Sprint(ms), fmt.Sprint(batch(text)))
}

func TestEachMessageGetsItsOwnResult(t *testing.T) {
	eachStore(t, func(t *testing.T, store idempotency.Store) {
		var got calls
		var j journal
		h := guard{Store: store, Observe: j.observe}.WrapEach(got.each)
		wantEach(t, h, "a bad b", nil, errBoom, nil)
		wantEach(t, h, "b - bad c - a", nil, nil, errBoom, nil, nil, nil)
		wantEach(t, h, "a c", nil, nil)
		wantEach(t, h, "")
		wantEqual(t, "calls", got.String(), "a bad b |  bad c ")
		wantEqual(t, "events", j.String(), "a ran 1, bad failed 1, b ran 1, "+
			"b skipped 0,  ran 1, bad failed 2, c ran 1,  ran 1, a skipped 0, a skipped 0, c skipped 0")
	})
}

func TestEachTakesNilForAllWell(t *testing.T) {
	eachStore(t, func(t *testing.T, store idempotency.Store) {
		wantEach(t, guard{Store: store}.WrapEach(func(context.Context, []envelope) []error { return nil }), "a b a", nil, nil, nil)
		wantEqual(t, "both are seen", seen(t, store, "a") && seen(t, store, "b"), true)
	})
}

func TestEachFailsAllOnAWrongLength(t *testing.T) {
	for _, length := range []int{0, 1, 3} {
		eachStore(t, func(t *testing.T, store idempotency.Store) {
			wantIs(t, store.Remember(t.Context(), "dup"), nil)
			g := guard{Store: store, Wait: -1}
			results := g.WrapEach(func(context.Context, []envelope) []error { return make([]error, length) })(t.Context(), batch("dup a b a"))
			wantEqual(t, "results", len(results), 4)
			wantIs(t, results[0], nil)
			for _, err := range results[1:] {
				wantText(t, err, fmt.Sprint(length, " results for 2 messages"))
				wantEqual(t, "permanent", idempotency.Permanent(err), false)
			}
			var s script
			wantEach(t, g.WrapEach(literals(s.handle).each), "a b", nil, nil)
			wantEqual(t, "runs on redelivery", s.runs, 2)
		})
	}
}

func TestEachCopiesShareTheFirstResult(t *testing.T) {
	eachStore(t, func(t *testing.T, store idempotency.Store) {
		var got calls
		var j journal
		began := time.Now()
		h := guard{Store: store, Observe: j.observe}.WrapEach(got.each)
		wantEach(t, h, "a bad a bad a", nil, errBoom, nil, errBoom, nil)
		wantEach(t, h, "bad", errBoom)
		wantEqual(t, "calls", got.String(), "a bad | bad")
		wantEqual(t, "events", j.String(), "a ran 1, bad failed 1, a skipped 0, bad failed 0, a skipped 0, bad failed 2")
		wantEqual(t, "waited", time.Since(began), 0)
	})
}

func TestEachRefusalHoldsUpNoOther(t *testing.T) {
	eachCountingStore(t, func(t *testing.T, store idempotency.Store) {
		var got calls
		h := guard{
			Store: store, RequireKey: true, MaxAttempts: 1, Fingerprint: func(m envelope) string { return m.Job },
			OnDuplicate: (&script{results: []error{errDown}}).handle,
		}.WrapEach(got.each)
		wantEach(t, h, "a=x bad a=y", nil, errBoom, idempotency.ErrIDReused)
		wantEach(t, h, "- b a=y bad a=x c a=x", idempotency.ErrNoKey, nil, idempotency.ErrIDReused, idempotency.ErrExhausted, errDown, nil, nil)
		wantEqual(t, "calls", got.String(), "a bad | b c")
	})
}

func TestEachBusyMessageHoldsUpNoOther(t *testing.T) {
	for name, c := range map[string]struct {
		after       time.Duration
		owner, want error
		calls       string
	}{
		"the copy succeeds":     {time.Second, nil, nil, "a b"},
		"the copy fails":        {time.Second, errBoom, nil, "a b | busy"},
		"the copy outlasts all": {time.Hour, nil, idempotency.ErrInFlight, "a b"},
	} {
		t.Run(name, func(t *testing.T) {
			eachStore(t, func(t *testing.T, store idempotency.Store) {
				var got calls
				results := make(chan error)
				h := guard{Store: store}.WrapEach(func(ctx context.Context, ms []envelope) []error {
					if ms[0].Job == "owner" {
						return []error{<-results}
					}
					return got.each(ctx, ms)
				})
				var wg sync.WaitGroup
				wg.Go(func() { wantEach(t, h, "busy=owner", c.owner) })
				synctest.Wait()
				wg.Go(func() { wantEach(t, h, "busy a busy b", c.want, nil, c.want, nil) })
				synctest.Wait()
				wantEqual(t, "the others are done", seen(t, store, "a") && seen(t, store, "b"), true)
				time.Sleep(c.after)
				results <- c.owner
				wg.Wait()
				wantEqual(t, "calls", got.String(), c.calls)
			})
		})
	}
}

func TestEachUnansweredMessageHoldsUpNoOther(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var got calls
		wantEach(t, guard{Store: &mute{}}.WrapEach(got.each), "a b c", nil, idempotency.ErrUnavailable, nil)
		wantEqual(t, "calls", got.String(), "a c")
	})
}

func TestEachAcksNothingDuringAnOutage(t *testing.T) {
	down := new(flakyClaimer)
	down.down.Store(true)
	for _, store := range []idempotency.Store{down, &plainStore{seenErr: errDown}} {
		synctest.Test(t, func(t *testing.T) {
			var got calls
			began := time.Now()
			wantEach(t, guard{Store: store, Wait: time.Minute}.WrapEach(got.each), "a b - a", errDown, errDown, nil, errDown)
			wantEqual(t, "calls", len(got), 1)
			wantEqual(t, "the batch waited once", time.Since(began) < 2*time.Minute, true)
			time.Sleep(5 * time.Minute) // for releases still being retried
		})
	}
}

func TestEachParksOnlyTheFailures(t *testing.T) {
	eachCountingStore(t, func(t *testing.T, store idempotency.Store) {
		var box letterbox
		var j journal
		h := guard{Store: store, MaxAttempts: 2, DeadLetter: box.take, Observe: j.observe}.WrapEach(new(calls).each)
		wantEach(t, h, "bad hopeless later a", errBoom, nil, idempotency.ErrTransient, nil)
		wantEach(t, h, "bad later bad b", nil, idempotency.ErrTransient, nil, nil)
		wantEqual(t, "dead letters", len(box.causes), 2)
		wantEqual(t, "events", j.String(), "bad failed 1, hopeless dead_lettered 1, later failed 1, a ran 1, "+
			"bad dead_lettered 2, later failed 1, bad dead_lettered 0, b ran 1")
	})
}

func TestEachPanicCondemnsNoNeighbour(t *testing.T) {
	eachCountingStore(t, func(t *testing.T, store idempotency.Store) {
		var got calls
		var box letterbox
		h := guard{Store: store, MaxAttempts: 1, DeadLetter: box.take}.WrapEach(got.each)
		wantEqual(t, "the panic", panicOf(func() { h(t.Context(), batch("a poison b")) }), any(errPanic))
		wantEach(t, h, "a poison b c d", nil, nil, nil, nil, nil)
		wantEqual(t, "calls", got.String(), "a poison b | a | poison | b | c d")
		wantEqual(t, "dead letters", len(box.causes), 1)
	})
}

func TestEachIsLinearWithManyFailures(t *testing.T) {
	fails := func(m envelope) bool { return m.Meta.ID < "8" } // half of them
	eachStore(t, func(t *testing.T, store idempotency.Store) {
		ms, handlerCalls, handed := traffic(2000), 0, 0
		claimer, counted := store.(*flakyClaimer)
		if counted {
			ms = traffic(100_000)
		}
		results := guard{Store: store, OnDuplicate: succeed}.WrapEach(func(_ context.Context, ms []envelope) []error {
			handlerCalls, handed = handlerCalls+1, handed+len(ms)
			results := make([]error, len(ms))
			for i, m := range ms {
				if fails(m) {
					results[i] = errBoom
				}
			}
			return results
		})(t.Context(), ms)
		for i, m := range ms {
			if (results[i] != nil) != fails(m) {
				t.Fatalf("message %d got %v", i, results[i])
			}
		}
		wantEqual(t, "calls", handlerCalls, 1)
		wantEqual(t, "messages handed over", handed, len(ms)/10*9)
		if counted && (claimer.claimed.Load() > 2*int64(len(ms)) || claimer.trips.Load() > int64(len(ms))/100) {
			t.Errorf("%d claims in %d round trips", claimer.claimed.Load(), claimer.trips.Load())
		}
	})
}

// The handler's results are for its own order, in which "bad" comes last.
func TestReorderedBatchAcknowledgesNoFailedMessage(t *testing.T) {
	handle := func(_ context.Context, m envelope) error { return map[string]error{"bad": errBoom}[m.Meta.ID] }
	sorted := func(ms []envelope) []envelope {
		slices.SortFunc(ms, func(a, b envelope) int { return strings.Compare(a.Meta.ID, b.Meta.ID) })
		return ms
	}
	eachStore(t, func(t *testing.T, store idempotency.Store) {
		h := guard{Store: store}.WrapEach(func(ctx context.Context, ms []envelope) []error { return oneByOne(ctx, handle, sorted(ms)) })
		wantText(t, h(t.Context(), batch("bad a"))[0], "reordered")
		wantEach(t, h, "bad a", errBoom, nil)
		wantEach(t, h, "c b", nil, nil)
	})
	eachStore(t, func(t *testing.T, store idempotency.Store) {
		h := guard{Store: store}.WrapBatch(func(ctx context.Context, ms []envelope) (int, error) { return inOrder(ctx, handle, sorted(ms)) })
		n, err := h(t.Context(), batch("bad a"))
		wantEqual(t, "the position", n, 0)
		wantIs(t, err, errBoom)
		wantEqual(t, "the failed message is seen", seen(t, store, "bad"), false)
	})
}

func TestChangingAMessageIsNoReordering(t *testing.T) {
	eachStore(t, func(t *testing.T, store idempotency.Store) {
		wantEach(t, guard{Store: store}.WrapEach(func(_ context.Context, ms []envelope) []error {
			ms[0].Meta.ID += " is changed"
			return []error{nil, errBoom}
		}), "a b", nil, errBoom)
	})
}

func TestSlowMessageGetsNoNeighbourParked(t *testing.T) {
	eachCountingStore(t, func(t *testing.T, store idempotency.Store) {
		var parked []string
		h := guard{Store: store, MaxAttempts: 1, DeadLetter: func(_ context.Context, m envelope, _ error) error {
			parked = append(parked, m.Meta.ID)
			return nil
		}}.WrapEach(func(ctx context.Context, ms []envelope) []error {
			return oneByOne(ctx, func(ctx context.Context, m envelope) error {
				if m.Meta.ID == "slow" {
					<-ctx.Done()
				}
				return ctx.Err()
			}, ms)
		})
		for range 2 {
			h(within(t, time.Second), batch("a slow b c"))
		}
		wantEach(t, h, "b c", nil, nil)
		wantEqual(t, "parked", fmt.Sprint(parked), "[slow]")
	})
}

func TestDeadlineThatPassedBeforeTheDeliveryIsNoAttempt(t *testing.T) {
	eachWrapper(t, eachCountingStore, func(t *testing.T, store idempotency.Store, wrap wrapping) {
		h := wrap.around(guard{Store: store, MaxAttempts: 1}, func(ctx context.Context, _ envelope) error { return ctx.Err() })
		wantIs(t, h(within(t, -time.Second), message("a")), context.DeadlineExceeded)
		wantResults(t, h, "a", nil)
	})
}
