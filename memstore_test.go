package idempotency_test

import (
	"context"
	"fmt"
	"math"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/idempotency/idempotency"
)

func TestRetention(t *testing.T) {
	for setting, ttl := range map[time.Duration]time.Duration{0: 24 * time.Hour, time.Second: time.Second} {
		synctest.Test(t, func(t *testing.T) {
			store := &idempotency.InMemoryStore{TTL: setting}
			h := idempotency.Wrap(store, succeed)
			// Ids arrive at every phase of the store's timer.
			const steps = 200
			for i := range 3 * steps {
				wantResults(t, h, fmt.Sprint(i), nil)
				if i >= steps {
					wantEqual(t, "kept for the TTL", seen(t, store, fmt.Sprint(i-steps+1)), true)
					wantResults(t, h, fmt.Sprint(i-steps+1), nil) // which does not extend it
					wantEqual(t, "kept 5% longer", seen(t, store, fmt.Sprint(i-steps-steps/20)), false)
				}
				time.Sleep(ttl / steps)
			}
		})
	}
}

func TestRetentionStartsAtSuccess(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store, results := &idempotency.InMemoryStore{TTL: time.Hour}, make(chan error)
		h := guard{Store: store, Wait: -1}.Wrap(gated(results))
		owner := start(t.Context(), h, "slow")
		deliverAll(t, idempotency.Wrap(store, succeed), traffic(1000))
		time.Sleep(3 * time.Hour)
		wantResults(t, h, "slow", idempotency.ErrInFlight)
		results <- nil
		wantIs(t, <-owner, nil)
		time.Sleep(59 * time.Minute)
		wantEqual(t, "Len", store.Len(), 1)
		wantEqual(t, "Evicted", store.Evicted(), 0)
	})
}

func TestNewestIDsAreKept(t *testing.T) {
	for _, limit := range []int{2, 1000, 50_000, 1_000_000} {
		store := &idempotency.InMemoryStore{MaxIDs: limit}
		bound, total := 2*limit+4096, 2*limit+10_000
		if limit >= 1_000_000 {
			bound, total = limit/100*115, limit/4*5
		}
		h := idempotency.Wrap(store, succeed)
		ms := make([]envelope, 1)
		for i := range total {
			ms[0] = message(fmt.Sprint(i))
			deliverAll(t, h, ms)
			if i%97 == 0 && (store.Len() >= bound || !seen(t, store, fmt.Sprint(max(0, i-limit+1)))) {
				t.Fatalf("MaxIDs %d: after %d ids, Len is %d or a new id is gone", limit, i+1, store.Len())
			}
		}
		wantEqual(t, "the oldest is kept", seen(t, store, "0"), false)
		wantEqual(t, "kept and evicted", store.Len()+int(store.Evicted()), total)
	}
}

func TestHugeLimits(t *testing.T) {
	store := &idempotency.InMemoryStore{MaxIDs: math.MaxInt, TTL: math.MaxInt64}
	deliverAll(t, guard{Store: store, Lease: math.MaxInt64, Wait: math.MaxInt64}.Wrap(succeed), traffic(10_000))
	wantEqual(t, "Len", store.Len(), 9000)
}

func TestEvictionSparesARunningClaim(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store, results := &idempotency.InMemoryStore{MaxIDs: 2}, make(chan error)
		h := guard{Store: store, Wait: -1}.Wrap(gated(results))
		owner := start(t.Context(), h, "slow")
		deliverAll(t, idempotency.Wrap(store, succeed), traffic(20_000))
		wantResults(t, h, "slow", idempotency.ErrInFlight)
		results <- nil
		wantIs(t, <-owner, nil)
		wantEqual(t, "seen", seen(t, store, "slow"), true)
	})
}

func TestMemoryReturns(t *testing.T) {
	ms := traffic(200_000)
	for name, c := range map[string]struct {
		drain func(*testing.T, *idempotency.InMemoryStore)
		limit func(peak int64) int64
	}{
		"Forget": {drain: func(t *testing.T, s *idempotency.InMemoryStore) { forgetAll(t, s, ms) }},
		"Purge":  {drain: func(_ *testing.T, s *idempotency.InMemoryStore) { s.Purge() }},
		"expiry": {drain: func(*testing.T, *idempotency.InMemoryStore) { time.Sleep(26 * time.Hour) }},
		"Forget of 99%": {
			func(t *testing.T, s *idempotency.InMemoryStore) { forgetAll(t, s, ms[len(ms)/100:]) },
			func(peak int64) int64 { return peak / 10 },
		},
		"expiry of 99%": {
			func(t *testing.T, s *idempotency.InMemoryStore) {
				time.Sleep(12 * time.Hour)
				for _, m := range ms[:len(ms)/100] {
					wantIs(t, s.Remember(t.Context(), m.Meta.ID), nil)
				}
				time.Sleep(14 * time.Hour)
			},
			func(peak int64) int64 { return peak / 10 },
		},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				before, store := heapBytes(), idempotency.NewInMemoryStore()
				deliverAll(t, idempotency.Wrap(store, succeed), ms)
				peak, limit := heapBytes()-before, int64(128<<10)
				if c.drain(t, store); c.limit != nil {
					limit = c.limit(peak)
				}
				if left := heapBytes() - before; left > limit || peak < 2<<20 {
					t.Errorf("%d bytes are left of %d, want at most %d", left, peak, limit)
				}
				wantEqual(t, "empty", store.Len() == 0, c.limit == nil)
			})
		})
	}
}

func TestSmallStoreDrainsAfterFailures(t *testing.T) {
	ms := make([]envelope, 1000)
	for i := range ms {
		ms[i] = message(fmt.Sprint("orders/", i))
	}
	before, store := heapBytes(), idempotency.NewInMemoryStore()
	failing := idempotency.Wrap(store, func(context.Context, envelope) error { return errDown })
	for _, m := range ms {
		wantIs(t, failing(t.Context(), m), errDown)
	}
	deliverAll(t, idempotency.Wrap(store, succeed), ms)
	if store.Purge(); heapBytes()-before > 128<<10 {
		t.Errorf("%d bytes are left", heapBytes()-before)
	}
	runtime.KeepAlive(ms)
	runtime.KeepAlive(store)
}

func TestSmallStoresAreSmall(t *testing.T) {
	ms := traffic(200_000)
	before, store := heapBytes(), idempotency.NewInMemoryStore()
	deliverAll(t, idempotency.Wrap(store, succeed), ms[:5])
	if n := heapBytes() - before; n > 16<<10 {
		t.Errorf("5 ids take %d bytes", n)
	}
	for i := 500; i < len(ms); i++ {
		wantIs(t, store.Remember(t.Context(), ms[i].Meta.ID), nil)
		forgetAll(t, store, ms[i-495:][:1])
	}
	if n := heapBytes() - before; n > 256<<10 {
		t.Errorf("%d ids take %d bytes after churn", store.Len(), n)
	}
	runtime.KeepAlive(ms)
	runtime.KeepAlive(store)
}

func TestUnusedStoreAllocatesNothing(t *testing.T) {
	stores := make([]idempotency.InMemoryStore, 11)
	wantEqual(t, "allocations", testing.AllocsPerRun(10, func() {
		s := &stores[0]
		stores = stores[1:]
		s.Purge()
		if ok, _ := s.Seen(context.Background(), "a"); ok || s.Forget(context.Background(), "a") != nil || s.Len() != 0 || s.Evicted() != 0 {
			t.Error("an unused store is not empty")
		}
	}), 0)
}

func TestPurgeRacingTheFirstWrite(t *testing.T) {
	for range 500 {
		store := idempotency.NewInMemoryStore()
		var wg sync.WaitGroup
		wg.Go(store.Purge)
		wg.Go(func() { _ = store.Remember(t.Context(), "a") })
		wg.Go(func() { _ = store.Remember(t.Context(), "b") })
		wg.Wait()
		wantEqual(t, "Len agrees with Seen", store.Len() == 2, seen(t, store, "a") && seen(t, store, "b"))
		store.Purge()
		wantEqual(t, "left after Purge", store.Len() > 0 || seen(t, store, "a"), false)
	}
}

func TestAbandonedStoreIsCollected(t *testing.T) {
	ms, goroutines := traffic(100_000), runtime.NumGoroutine()
	before := heapBytes()
	deliverAll(t, idempotency.Wrap(idempotency.NewInMemoryStore(), succeed), ms)
	if left := heapBytes() - before; left > 64<<10 || runtime.NumGoroutine() > goroutines {
		t.Errorf("%d bytes and %d goroutines are left", left, runtime.NumGoroutine()-goroutines)
	}
	runtime.KeepAlive(ms)
}

func TestStoreKeepsNoReferenceToAnID(t *testing.T) {
	store := idempotency.NewInMemoryStore()
	before := heapBytes()
	wantResults(t, idempotency.Wrap(store, succeed), strings.Repeat("x", 1<<20)[:40], nil)
	if left := heapBytes() - before; left > 64<<10 {
		t.Errorf("%d bytes are held", left)
	}
	wantEqual(t, "Len", store.Len(), 1)
}

func TestStoreIsUsableAcrossBubbles(t *testing.T) {
	store := idempotency.NewInMemoryStore()
	for i := range 2 {
		synctest.Test(t, func(t *testing.T) {
			results := make(chan error)
			h := idempotency.Wrap(store, gated(results))
			owner, waiter := start(t.Context(), h, fmt.Sprint(i)), start(t.Context(), h, fmt.Sprint(i))
			results <- nil
			wantIs(t, <-owner, nil)
			wantIs(t, <-waiter, nil)
			store.Purge()
		})
	}
}

func TestSlowTrafficIsBoundedToo(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store := &idempotency.InMemoryStore{MaxIDs: 100}
		for ms := range slices.Chunk(traffic(10_000), 250) {
			deliverAll(t, idempotency.Wrap(store, succeed), ms)
			time.Sleep(30 * time.Minute)
		}
		if n := store.Len(); n < 100 || n >= 2*100+4096 {
			t.Errorf("Len is %d", n)
		}
	})
}

// Forgetting nearly every id, some time later, leaves more generations than there are ranks.
func TestSparseSurvivorsKeepTheirOrderAndTTL(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const limit, rounds = 1000, 400
		store := &idempotency.InMemoryStore{MaxIDs: 3 * limit}
		ms := traffic(limit)
		for i := range rounds {
			wantIs(t, store.Remember(t.Context(), fmt.Sprint(i)), nil)
			deliverAll(t, idempotency.Wrap(store, succeed), ms)
			forgetAll(t, store, ms)
			time.Sleep(3 * time.Minute)
		}
		wantEqual(t, "Len", store.Len(), rounds)
		time.Sleep(4 * time.Hour) // the first is a day old
		for i := range rounds {
			wantEqual(t, "kept for the TTL", i+1 == rounds || seen(t, store, fmt.Sprint(i+1)), true)
			wantEqual(t, "kept 5% longer", seen(t, store, fmt.Sprint(i-24)), false)
			time.Sleep(3 * time.Minute)
		}
	})
}

func lookup(t *testing.T, store *idempotency.InMemoryStore, id string) idempotency.Record {
	t.Helper()
	r, err := store.Lookup(t.Context(), id)
	wantIs(t, err, nil)
	return r
}

func TestLookupFollowsAMessage(t *testing.T) {
	for _, id := range []string{"a", "0f8fad5b-d9cb-469f-a165-70867728950e", strings.Repeat("long", 100)} {
		for _, w := range wrappings {
			synctest.Test(t, func(t *testing.T) {
				store, results := idempotency.NewInMemoryStore(), make(chan error)
				h := w.wrap.around(guard{Store: store}, gated(results))
				wantEqual(t, "a new id", lookup(t, store, id), idempotency.Record{})
				for failures, result := range []error{errBoom, errBoom, errOutage} {
					owner := start(t.Context(), h, id)
					wantEqual(t, "during a run", lookup(t, store, id), idempotency.Record{Running: true, Failures: failures})
					results <- result
					wantIs(t, <-owner, result)
				}
				wantEqual(t, "after the failures", lookup(t, store, id), idempotency.Record{Failures: 2})
				close(results)
				wantResults(t, h, id, nil)
				r := lookup(t, store, id)
				wantEqual(t, "after a success", r, idempotency.Record{Done: true, Expires: r.Expires})
				wantIs(t, store.Forget(t.Context(), id), nil)
				wantEqual(t, "after Forget", lookup(t, store, id), idempotency.Record{})
			})
		}
	}
}

func TestLookupTellsWhenARecordExpires(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const ttl = 100 * time.Minute
		store := &idempotency.InMemoryStore{TTL: ttl}
		wantIs(t, store.Remember(t.Context(), "older"), nil)
		time.Sleep(31 * time.Minute)
		wantIs(t, store.Remember(t.Context(), "a"), nil)
		began := time.Now()
		for ; time.Since(began) <= ttl; time.Sleep(time.Minute) {
			wantBetween(t, "expiry", lookup(t, store, "a").Expires.Sub(began), ttl, ttl+ttl/20)
		}
		time.Sleep(ttl / 20)
		wantEqual(t, "after the TTL", lookup(t, store, "a"), idempotency.Record{})
	})
}
