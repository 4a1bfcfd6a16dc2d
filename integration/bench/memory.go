package main

import (
	"context"
	"fmt"
	"math/rand/v2"
	"runtime"
	"slices"
	"testing"

	"github.com/idempotency/idempotency"
)

const million = 1_000_000

// A trial measures one way to put an empty record before a handler.
type trial func(wrap func(handler) handler) float64

func inMemory(h handler) handler { return idempotency.Wrap(idempotency.NewInMemoryStore(), h) }

// versus compares Wrap with the named filters, or with all of them.
func (t trial) versus(name, unit string, a aim, rivals ...string) contest {
	c := contest{unit: unit, rows: []row{{name, a, func() float64 { return t(inMemory) }}}}
	for _, f := range filters {
		if len(rivals) == 0 || slices.Contains(rivals, f.name) {
			c.rivals = append(c.rivals, contender{f.name, func() float64 { return t(f.wrap) }})
		}
	}
	return c
}

func onMillion(kind idKind, pass func(ids []string) float64) float64 {
	ids := traffic(kind, million)
	return warm(func() float64 { return pass(ids) })
}

func fromEmpty(kind idKind, goroutines int) trial {
	return func(wrap func(handler) handler) float64 {
		return onMillion(kind, func(ids []string) float64 { return deliver(wrap(succeed), ids, goroutines) })
	}
}

// duplicates delivers copies of a million done ids, in random order.
func duplicates(wrap func(handler) handler) float64 {
	h, ids := wrap(succeed), distinct(uuids, million)
	deliver(h, ids, 1)
	r, copies := rand.New(rand.NewPCG(3, 4)), make([]string, million)
	for i := range copies {
		copies[i] = ids[r.IntN(million)]
	}
	received(copies)
	return warm(func() float64 { return deliver(h, copies, 1) })
}

// heap makes ids on the spot, so a filter is charged for the strings that it keeps.
func heap(wrap func(handler) handler) float64 {
	r, before, h := rand.NewChaCha8([32]byte{}), heapBytes(), wrap(succeed)
	for i := range million {
		var m envelope
		m.Meta.ID = uuids(r, i)
		check(h(background, m))
	}
	defer runtime.KeepAlive(h)
	return (heapBytes() - before) / million
}

// allocations rounds down, so the rare growth of a table does not count.
func allocations() float64 {
	h, ids := inMemory(succeed), traffic(uuids, million/10)
	return testing.AllocsPerRun(len(ids)-1, func() {
		var m envelope
		m.Meta.ID, ids = ids[0], ids[1:]
		check(h(background, m))
	})
}

// guarded is a row for more than plain Wrap. Each pass gets an empty store.
func guarded(name string, g guard, pass func(g guard, ids []string) float64) row {
	return row{"1M UUIDs, " + name, aim{target: 1.3}, func() float64 {
		return onMillion(uuids, func(ids []string) float64 {
			g.Store = idempotency.NewInMemoryStore()
			return pass(g, ids)
		})
	}}
}

func oneByOne(g guard, ids []string) float64 { return deliver(g.Wrap(succeed), ids, 1) }

// sometimesFailing fails one run in a hundred, and delivers its message again.
func sometimesFailing(g guard, ids []string) float64 {
	runs := 0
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
}

func idOf(m envelope) string                            { return m.Meta.ID }
func fingerprint(m envelope) string                     { return m.Meta.ID[:16] }
func observe(context.Context, idempotency.Event)        {}
func deadLetter(context.Context, envelope, error) error { return nil }

func guardedRows() []row {
	rows := []row{
		guarded("Key", guard{Key: idOf, RequireKey: true}, oneByOne),
		guarded("Fingerprint", guard{Fingerprint: fingerprint}, oneByOne),
		guarded("Observe", guard{Observe: observe}, oneByOne),
		guarded("MaxAttempts, 1% failing", guard{MaxAttempts: 2, DeadLetter: deadLetter}, sometimesFailing),
	}
	for _, size := range []int{10, 1000, 100_000} {
		rows = append(rows, guarded(fmt.Sprint("WrapBatch of ", size), guard{}, func(g guard, ids []string) float64 {
			return deliverBatches(whole(g.WrapBatch(succeedAll)), ids, size)
		}), guarded(fmt.Sprint("WrapEach of ", size), guard{}, func(g guard, ids []string) float64 {
			return deliverBatches(each(g.WrapEach(succeedEach)), ids, size)
		}))
	}
	return rows
}

// Every rival runs on the first contest. The rest have those that come near the lead.
func memoryContests() []contest {
	first := fromEmpty(uuids, 1).versus("1M UUIDs, Wrap", "ns", aim{target: 2})
	first.rows = append(first.rows, guardedRows()...)
	shape := func(name string, kind idKind) contest {
		return fromEmpty(kind, 1).versus(name, "ns", aim{target: 2}, "xsync", "locked map", "fastcache")
	}
	return []contest{
		first,
		shape("1M ULIDs", ulids),
		shape("1M topic/partition/offset", offsets),
		shape("1M of 64 hex digits", digests),
		shape("1M keys made by Join", names),
		fromEmpty(uuids, 2).versus("1M UUIDs, 2 goroutines", "ns", aim{target: 1}, "xsync", "striped maps"),
		trial(duplicates).versus("duplicates only, 1M ids", "ns", aim{target: 1.5}, "golang-lru", "striped maps", "locked map"),
		trial(heap).versus("heap per UUID, 1M", "B", atMost(30), "fastcache", "locked map"),
		{unit: "allocations", rows: []row{{"allocations for Wrap", atMost(0), allocations}}},
	}
}
