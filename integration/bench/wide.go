package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"runtime"
	"strings"
	"sync"
	"time"

	"github.com/idempotency/idempotency"
)

type guard = idempotency.Guard[envelope]

// mapStore is a user's plain Store.
type mapStore struct{ lockedMap }

func (s *mapStore) Seen(_ context.Context, id string) (bool, error) { return s.seen(id), nil }
func (s *mapStore) Remember(_ context.Context, id string) error     { s.record(id); return nil }
func (s *mapStore) Forget(_ context.Context, id string) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.ids, id)
	return nil
}

// onMillion times a pass over a million messages.
func onMillion(name string, pass func([]string) float64) contender {
	return contender{name, func() float64 {
		ids := traffic(uuids, million)
		return warm(func() float64 { return pass(ids) })
	}}
}

func withGuard(name string, g guard) contender {
	return onMillion(name, func(ids []string) float64 {
		g.Store = idempotency.NewInMemoryStore()
		return deliver(g.Wrap(succeed), ids, 1)
	})
}

func direct(method string, filled bool, call func(idempotency.Store, context.Context, string) error) row {
	on := func(name string, newStore func() idempotency.Store) contender {
		return onMillion(name, func(ids []string) float64 {
			store := newStore()
			if filled {
				deliver(func(ctx context.Context, m envelope) error { return store.Remember(ctx, m.Meta.ID) }, ids, 1)
			}
			return deliver(func(ctx context.Context, m envelope) error { return call(store, ctx, m.Meta.ID) }, ids, 1)
		})
	}
	return row{name: "direct " + method + ", 1M", unit: "ns", contenders: []contender{
		on("ours", func() idempotency.Store { return idempotency.NewInMemoryStore() }),
		on("locked map", func() idempotency.Store { return new(mapStore) }),
	}}
}

func metaID(size int) row {
	body := fmt.Appendf(nil, `{"job":"urn:orders:created","data":{"note":%q},"meta":{"id":"0f8fad5b-d9cb-469f-a165-70867728950e","queue":"orders"},"attempts":0}`,
		strings.Repeat("x", size-130))
	reading := func(name string, read func()) contender {
		return contender{name, func() float64 {
			return warm(func() float64 {
				return deliver(func(context.Context, envelope) error { read(); return nil }, make([]string, 20), 1) / 1e3
			})
		}}
	}
	return row{name: fmt.Sprintf("MetaID, %d B", size), unit: "µs", contenders: []contender{
		reading("ours", func() { idempotency.MetaID(body) }),
		reading("json.Unmarshal", func() { check(json.Unmarshal(body, new(struct{ Meta struct{ ID string } }))) }),
	}}
}

// tenfold compares the cost per message of a load with that of a tenth of it.
func tenfold(name, unit string, n int, measure func(n int) float64) row {
	at := func(name string, n int) contender {
		return contender{name, func() float64 { return warm(func() float64 { return measure(n) }) }}
	}
	return row{name: name, unit: unit, contenders: []contender{at("ours", n), at("ours at a tenth", n/10)}}
}

// inFlight holds every handler until all n have started.
func inFlight(store idempotency.Store, ids []string) float64 {
	var started sync.WaitGroup
	started.Add(len(ids))
	return deliver(idempotency.Wrap(store, func(context.Context, envelope) error {
		started.Done()
		started.Wait()
		return nil
	}), ids, len(ids))
}

// copies holds the one run until all n copies have been sent.
func copies(store idempotency.Store, n int) float64 {
	var sent sync.WaitGroup
	sent.Add(n)
	h := idempotency.Wrap(store, func(context.Context, envelope) error { sent.Wait(); return nil })
	return deliver(func(ctx context.Context, m envelope) error {
		sent.Done()
		m.Meta.ID = "one"
		return h(ctx, m)
	}, make([]string, n), n)
}

// fill delivers n ids made on the spot, and returns the slowest call in milliseconds.
func fill(h handler, n int) float64 {
	var slowest time.Duration
	var m envelope
	for i := range n {
		m.Meta.ID = fmt.Sprintf("0f8fad5b-d9cb-469f-a165-%012x", i)
		start := time.Now()
		check(h(context.Background(), m))
		slowest = max(slowest, time.Since(start))
	}
	return float64(slowest) / 1e6
}

func collection(name string, f filter, n int) contender {
	return contender{name, func() float64 {
		h := f.wrap(defaultRoom, succeed)
		defer runtime.KeepAlive(h)
		fill(h, n)
		return warm(func() float64 { return timed(1, 1, func(context.Context, int, int) { runtime.GC() }) / 1e6 })
	}}
}

func wideRows() (rows []row) {
	plain := withGuard("plain Wrap", guard{})
	for _, size := range []int{10, 1000, 100_000} {
		rows = append(rows, row{name: fmt.Sprint("memory, batches of ", size), unit: "ns", target: 1 / 1.2, contenders: []contender{
			onMillion("ours", func(ids []string) float64 {
				return deliverBatches(guard{Store: idempotency.NewInMemoryStore()}.WrapBatch(succeedAll), ids, size)
			}), plain,
		}})
	}
	for _, c := range []contender{
		withGuard("Key and RequireKey", guard{Key: func(m envelope) string { return m.Meta.ID }, RequireKey: true}),
		withGuard("Fingerprint", guard{Fingerprint: func(m envelope) string { return m.Meta.ID[:16] }}),
		withGuard("OnDuplicate and Observe", guard{OnDuplicate: succeed, Observe: func(context.Context, idempotency.Event) {}}),
		onMillion("MaxAttempts, 1% failing", func(ids []string) float64 {
			runs, errFailed := 0, errors.New("failed")
			g := guard{Store: idempotency.NewInMemoryStore(), MaxAttempts: 2, DeadLetter: func(context.Context, envelope, error) error { return nil }}
			h := g.Wrap(func(context.Context, envelope) error {
				if runs++; runs%100 == 0 {
					return errFailed
				}
				return nil
			})
			return deliver(func(ctx context.Context, m envelope) error {
				if h(ctx, m) == nil {
					return nil
				}
				return h(ctx, m)
			}, ids, 1)
		}),
	} {
		rows = append(rows, row{name: "Guard: " + c.name, unit: "ns", contenders: []contender{c, plain}})
	}
	return append(rows,
		row{name: "a plain Store over a locked map", unit: "ns", contenders: []contender{
			onMillion("ours", func(ids []string) float64 { return deliver(idempotency.Wrap(new(mapStore), succeed), ids, 1) }),
			onMillion("locked map", func(ids []string) float64 { return deliver(filters[1].wrap(0, succeed), ids, 1) }),
		}},
		direct("Seen", true, func(s idempotency.Store, ctx context.Context, id string) error { _, err := s.Seen(ctx, id); return err }),
		direct("Remember", false, idempotency.Store.Remember),
		direct("Forget", true, idempotency.Store.Forget),
		metaID(200), metaID(million),
		tenfold("memory, 10,000 handlers in flight", "ns", 10_000, func(n int) float64 {
			return inFlight(idempotency.NewInMemoryStore(), distinct(uuids, n))
		}),
		tenfold("memory, 1,000 copies of one id", "ns", 1000, func(n int) float64 { return copies(idempotency.NewInMemoryStore(), n) }),
		tenfold("10M UUIDs, per message", "ns", 10*million, func(n int) float64 {
			return deliver(filters[0].wrap(defaultRoom, succeed), traffic(uuids, n), 1)
		}),
		row{name: "12M UUIDs, evicting past 10M, slowest call", unit: "ms", contenders: []contender{
			{"ours", func() float64 { return fill(filters[0].wrap(defaultRoom, succeed), 12*million) }},
			{"no store at all", func() float64 { return fill(succeed, 12*million) }},
		}},
		row{name: "10M UUIDs, one GC cycle", unit: "ms", contenders: []contender{
			collection("ours", filters[0], 10*million), collection("ours, empty", filters[0], 0), collection("locked map", filters[1], 10*million),
		}},
	)
}
