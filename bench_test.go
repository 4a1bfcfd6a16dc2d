package idempotency_test

import (
	"context"
	"fmt"
	"hash/maphash"
	"math/rand/v2"
	"runtime"
	"sync"
	"testing"

	"github.com/idempotency/idempotency"
)

// Rivals from other modules are in the integration module's bench command.

func uuid(r *rand.Rand) string {
	a, b := r.Uint64(), r.Uint64()
	return fmt.Sprintf("%08x-%04x-%04x-%04x-%012x", a>>32, a>>16&0xffff, a&0xffff, b>>48, b&(1<<48-1))
}

// traffic returns n messages, a tenth of them copies of an earlier one.
func traffic(n int) []envelope {
	r := rand.New(rand.NewPCG(1, 2))
	ms := make([]envelope, n)
	for i := range ms {
		if i%10 == 9 {
			ms[i] = message(string([]byte(ms[r.IntN(i)].Meta.ID)))
		} else {
			ms[i] = message(uuid(r))
		}
	}
	return ms
}

// feed delivers one envelope again and again with each id. A slice of envelopes
// would push every contender's table out of the cache.
func feed(b *testing.B, h handler, ids []string) {
	ms := make([]envelope, 1)
	for _, ms[0].Meta.ID = range ids {
		if err := h(context.Background(), ms[0]); err != nil {
			b.Error(err)
		}
	}
}

func trafficIDs(n int) (ids []string) {
	for _, m := range traffic(n) {
		ids = append(ids, m.Meta.ID)
	}
	return ids
}

// mapWrap is check, run, record over some locked maps.
func mapWrap(stripes uint64, h handler) handler {
	seed := maphash.MakeSeed()
	maps := make([]struct {
		sync.Mutex
		ids map[string]struct{}
		_   [48]byte
	}, stripes)
	for i := range maps {
		maps[i].ids = map[string]struct{}{}
	}
	return func(ctx context.Context, m envelope) error {
		s := &maps[0]
		if stripes > 1 {
			s = &maps[maphash.String(seed, m.Meta.ID)&(stripes-1)]
		}
		s.Lock()
		_, seen := s.ids[m.Meta.ID]
		s.Unlock()
		if seen {
			return nil
		}
		if err := h(ctx, m); err != nil {
			return err
		}
		s.Lock()
		s.ids[m.Meta.ID] = struct{}{}
		s.Unlock()
		return nil
	}
}

var contenders = []struct {
	name string
	wrap func() handler
}{
	{"Wrap", func() handler { return idempotency.Wrap(idempotency.NewInMemoryStore(), succeed) }},
	{"LockedMap", func() handler { return mapWrap(1, succeed) }},
	{"StripedMaps", func() handler { return mapWrap(64, succeed) }},
}

func perMessage(b *testing.B, messages int) {
	b.ReportMetric(float64(b.Elapsed())/float64(b.N)/float64(messages), "ns/msg")
	b.ReportMetric(0, "ns/op")
}

func BenchmarkFromEmpty(b *testing.B) {
	for _, load := range []struct{ messages, goroutines int }{{1e6, 1}, {1e6, 2}, {1e4, 1}} {
		ids := trafficIDs(load.messages)
		for _, c := range contenders {
			b.Run(fmt.Sprintf("messages=%d/goroutines=%d/%s", load.messages, load.goroutines, c.name), func(b *testing.B) {
				for b.Loop() {
					h, share := c.wrap(), len(ids)/load.goroutines
					var wg sync.WaitGroup
					for g := range load.goroutines {
						wg.Go(func() { feed(b, h, ids[g*share:][:share]) })
					}
					wg.Wait()
				}
				perMessage(b, len(ids))
			})
		}
	}
}

func BenchmarkDuplicates(b *testing.B) {
	for _, n := range []int{1e3, 1e6} {
		for _, c := range contenders {
			b.Run(fmt.Sprintf("messages=%d/%s", n, c.name), func(b *testing.B) {
				h, copies := c.wrap(), trafficIDs(n)
				feed(b, h, trafficIDs(n))
				for b.Loop() {
					feed(b, h, copies)
				}
				perMessage(b, n)
			})
		}
	}
}

// BenchmarkHeap makes each id on the spot, so that a map is charged for the
// strings that it keeps alive.
func BenchmarkHeap(b *testing.B) {
	const n = 900_000
	for _, c := range contenders {
		b.Run(c.name, func(b *testing.B) {
			for b.Loop() {
				r, before, h := rand.New(rand.NewPCG(1, 2)), heapBytes(), c.wrap()
				for range n {
					feed(b, h, []string{uuid(r)})
				}
				b.ReportMetric(float64(heapBytes()-before)/n, "B/id")
				runtime.KeepAlive(h)
			}
		})
	}
}

func BenchmarkHeapAfterForget(b *testing.B) {
	ms := traffic(1e6)
	for b.Loop() {
		before, store := heapBytes(), idempotency.NewInMemoryStore()
		deliverAll(b, idempotency.Wrap(store, succeed), ms)
		peak := heapBytes() - before
		forgetAll(b, store, ms[:len(ms)/100*99])
		b.ReportMetric(100*float64(heapBytes()-before)/float64(peak), "%-of-peak-at-1%")
		forgetAll(b, store, ms[len(ms)/100*99:])
		b.ReportMetric(float64(heapBytes()-before)/1024, "KiB-drained")
		runtime.KeepAlive(store)
	}
}
