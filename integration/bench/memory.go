package main

import (
	"context"
	"math/rand/v2"
	"runtime"
)

const (
	million     = 1_000_000
	defaultRoom = 10 * million
)

// versus makes a row of every filter, or of those that evict.
func versus(name, unit string, target float64, evicting bool, measure func(filter) float64) row {
	r := row{name: name, unit: unit, target: target}
	for _, f := range filters {
		if f.evicts || !evicting {
			r.contenders = append(r.contenders, contender{f.name, func() float64 { return measure(f) }})
		}
	}
	return r
}

func fromEmpty(name string, target float64, kind idKind, n, goroutines int) row {
	return versus(name, "ns", target, false, func(f filter) float64 {
		ids := traffic(kind, n)
		return warm(func() float64 { return deliver(f.wrap(defaultRoom, succeed), ids, goroutines) })
	})
}

// duplicates delivers a million copies of n done ids, in random order.
func duplicates(name string, target float64, n int) row {
	return versus(name, "ns", target, false, func(f filter) float64 {
		h, ids := f.wrap(defaultRoom, succeed), distinct(uuids, n)
		deliver(h, ids, 1)
		r, copies := rand.New(rand.NewPCG(3, 4)), make([]string, min(20*n, million))
		for i := range copies {
			copies[i] = ids[r.IntN(n)]
		}
		received(copies)
		return warm(func() float64 { return deliver(h, copies, 1) })
	})
}

// heap makes ids on the spot, so a filter is charged for the strings that it keeps.
func heap(name string, kind idKind) row {
	return versus(name, "B", 0, false, func(f filter) float64 {
		r, before, h := rand.NewChaCha8([32]byte{}), heapBytes(), f.wrap(defaultRoom, succeed)
		for i := range million {
			var m envelope
			m.Meta.ID = kind(r, i)
			check(h(context.Background(), m))
		}
		defer runtime.KeepAlive(h)
		return (heapBytes() - before) / million
	})
}

func memoryRows() []row {
	return []row{
		fromEmpty("1M UUIDs, 1 goroutine", 2, uuids, million, 1),
		fromEmpty("1M UUIDs, 2 goroutines", 2, uuids, million, 2),
		fromEmpty("1M ULIDs", 2, ulids, million, 1),
		fromEmpty("1M topic/partition/offset", 2, offsets, million, 1),
		fromEmpty("1M of 64 hex digits", 2, digests, million, 1),
		versus("full at 1M, evicting", "ns", 3, true, func(f filter) float64 {
			h, ids := f.wrap(million, succeed), traffic(uuids, 3*million)
			deliver(h, ids[:2*million], 1)
			return deliver(h, ids[2*million:], 1)
		}),
		fromEmpty("10,000 UUIDs from empty", 1.5, uuids, 10_000, 1),
		duplicates("duplicates only, 1,000 ids", 1, 1000),
		duplicates("duplicates only, 1M ids", 2, million),
		heap("heap per UUID, 1M", uuids),
		heap("heap per ULID, 1M", ulids),
		fromEmpty("1M keys made by Join", 0, names, million, 1),
	}
}
