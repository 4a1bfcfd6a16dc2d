package fleet

import (
	"context"
	"errors"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/ledger"
	"github.com/idempotency/idempotency/internal/model"
	"github.com/idempotency/idempotency/internal/remote"
)

// These cases come up in too few seeds for the default range to be sure of them.

const rareLease = 3 * time.Second

// A scripted store passes each Claim and Finish through a function that may fail or delay it.
type scripted struct {
	model.Claimer
	before func(context.Context, method) error
}

func (s *scripted) Claim(ctx context.Context, claims []idempotency.Claim, lease time.Duration) error {
	if err := s.before(ctx, claim); err != nil {
		return err
	}
	return s.Claimer.Claim(ctx, claims, lease)
}

func (s *scripted) Finish(ctx context.Context, claims []idempotency.Claim) error {
	if err := s.before(ctx, finish); err != nil {
		return err
	}
	return s.Claimer.Finish(ctx, claims)
}

// rare runs test with a guard for messages of the form "id" or "id=content".
func rare(t *testing.T, test func(*testing.T, *scripted, idempotency.Guard[string])) {
	synctest.Test(t, func(t *testing.T) {
		s := &scripted{before: func(context.Context, method) error { return nil }}
		key := func(m string) string { return strings.Split(m, "=")[0] }
		test(t, s, idempotency.Guard[string]{Store: s, Key: key, Fingerprint: strings.Clone, Lease: rareLease})
		time.Sleep(10 * rareLease)
	})
}

func wantHeld(t *testing.T, s *scripted, id string) {
	t.Helper()
	time.Sleep(2 * rareLease)
	s.Edit(id, func(r *model.Record) {
		if !r.Done && !time.Now().Before(r.Until) {
			t.Errorf("the claim on %s has lapsed", id)
		}
	})
}

type untouched struct{ *scripted }

func (u untouched) Wrapped() (store, handler any) { return u.scripted, func() {} }

func (untouched) Transact(ctx context.Context, _ remote.Transaction, handler func(context.Context) error) error {
	return handler(ctx)
}

func TestATransactionIsRenewedAfterAClaimThatTookLongerThanALease(t *testing.T) {
	rare(t, func(t *testing.T, s *scripted, g idempotency.Guard[string]) {
		var latency atomic.Int64
		latency.Store(int64(rareLease / 3))
		g.Store, s.before = untouched{s}, func(context.Context, method) error {
			time.Sleep(time.Duration(latency.Load()))
			return nil
		}
		h := g.Wrap(func(_ context.Context, id string) error {
			if id == "a" {
				wantHeld(t, s, id)
			}
			return nil
		})
		err := h(t.Context(), "from which it learns that the store is slow")
		latency.Store(int64(rareLease + time.Millisecond))
		if err = errors.Join(err, h(t.Context(), "a")); err != nil {
			t.Error(err)
		}
	})
}

func TestABatchKeepsItsOtherClaimsWhenOneIsLost(t *testing.T) {
	rare(t, func(t *testing.T, s *scripted, g idempotency.Guard[string]) {
		g.WrapEach(func(ctx context.Context, _ []string) []error {
			s.Edit("a", func(r *model.Record) { *r = model.Record{} })
			if wantHeld(t, s, "b"); !errors.Is(context.Cause(ctx), idempotency.ErrLeaseLost) {
				t.Error("the handler was not told of the lost claim")
			}
			return nil
		})(t.Context(), []string{"a", "b"})
	})
}

func TestAFailedReleaseIsNotTakenForThatOfACopy(t *testing.T) {
	rare(t, func(t *testing.T, s *scripted, g idempotency.Guard[string]) {
		var calls atomic.Int32
		recovers := time.Now().Add(2 * rareLease)
		s.before = func(_ context.Context, m method) error {
			if calls.Add(1) == 1 || m == finish && time.Now().Before(recovers) {
				return errNetwork
			}
			return nil
		}
		func() {
			defer func() { _ = recover() }()
			g.WrapEach(func(context.Context, []string) []error { panic(errBoom) })(t.Context(), []string{"a", "a"})
		}()
		time.Sleep(2 * rareLease)
		s.Edit("a", func(r *model.Record) {
			if r.Token != 0 || ledger.History(r.Tally).Failures() != 1 {
				t.Errorf("the record is %+v, want it released with one failure", *r)
			}
		})
	})
}

func TestOtherContentRunsAfterItsIDHasFailedInTheBatch(t *testing.T) {
	for _, deadLetter := range []func(context.Context, string, error) error{nil, func(context.Context, string, error) error { return nil }} {
		rare(t, func(t *testing.T, _ *scripted, g idempotency.Guard[string]) {
			var ran []string
			g.DeadLetter = deadLetter
			results := g.WrapEach(func(_ context.Context, batch []string) []error {
				if ran = append(ran, batch...); batch[0] == "a=bad" {
					return []error{idempotency.ErrPoison}
				}
				return nil
			})(t.Context(), []string{"a=bad", "a=good"})
			if results[1] != nil || !slices.Equal(ran, []string{"a=bad", "a=good"}) {
				t.Errorf("ran %v with the results %v, want both run and the second done", ran, results)
			}
		})
	}
}

func TestABatchOnADarkStoreReturnsSoonAfterItsDeadline(t *testing.T) {
	rare(t, func(t *testing.T, s *scripted, g idempotency.Guard[string]) {
		var calls atomic.Int32
		s.before = func(ctx context.Context, m method) error {
			if m == finish {
				<-ctx.Done()
				return ctx.Err()
			} else if calls.Add(1) == 1 {
				return errNetwork
			}
			return nil
		}
		s.Edit("busy", func(r *model.Record) { r.Token, r.Until = 1, time.Now().Add(rareLease) })
		s.Edit("suspect", func(r *model.Record) { r.Tally = int64(ledger.Suspicion) })
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		began := time.Now()
		_, err := g.WrapBatch(func(_ context.Context, b []string) (int, error) { return len(b), nil })(ctx, []string{"busy", "suspect", "a"})
		if late := time.Since(began) - time.Second; late > time.Second/2 || !errors.Is(err, idempotency.ErrInFlight) {
			t.Errorf("returned %v after the deadline, with %v", late, err)
		}
	})
}

func TestALateClaimIsKeptWhileItsBatchRunsAnotherMessage(t *testing.T) {
	rare(t, func(t *testing.T, s *scripted, g idempotency.Guard[string]) {
		ready := time.Now().Add(2*rareLease + time.Millisecond)
		s.before = func(context.Context, method) error {
			if left := time.Until(ready); left > rareLease+time.Millisecond {
				time.Sleep(rareLease / 3)
			} else {
				time.Sleep(max(left, time.Millisecond))
			}
			return nil
		}
		h := g.WrapEach(func(_ context.Context, ids []string) []error {
			if ids[0] == "b" {
				wantHeld(t, s, "a")
			}
			return nil
		})
		err := errors.Join(h(t.Context(), []string{"from which it learns that the store is slow"})...)
		s.Edit("b", func(r *model.Record) { r.Tally = int64(ledger.Suspicion) }) // so it is claimed again, in good time
		time.Sleep(time.Until(ready) - rareLease - time.Millisecond)
		if err = errors.Join(append(h(t.Context(), []string{"a", "b"}), err)...); err != nil {
			t.Error(err)
		}
	})
}
