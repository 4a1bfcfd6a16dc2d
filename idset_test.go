package idempotency

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"testing"
	"unsafe"

	"github.com/idempotency/idempotency/internal/idtable"
	"github.com/idempotency/idempotency/internal/ledger"
)

func newSet() *idSet {
	s := NewInMemoryStore()
	return &s.use(&s.ids).idSet
}

func TestShardsFillWholeCacheLines(t *testing.T) {
	size := unsafe.Sizeof(shard{})
	if size%cacheLine != 0 || size > 3*cacheLine {
		t.Errorf("a shard takes %d bytes", size)
	}
	if at := uintptr(unsafe.Pointer(&newSet().shards)); at%cacheLine != 0 {
		t.Errorf("the shards start at %#x", at)
	}
}

func TestIDsSpreadOverShards(t *testing.T) {
	for _, form := range []string{"00000000-0000-4000-8000-%012x", "%08x-0000-4000-8000-000000000000", "00000000-0000-%04x-8000-000000000000", "%d", "%08d/orders", "orders/%d"} {
		s := newSet()
		for i := range 64_000 {
			s.put(fmt.Sprintf(form, i), "")
		}
		s.each(func(ids *idtable.Generations) {
			var c idtable.Census
			if ids.Count(&c); c.All < 400 || c.All > 1600 {
				t.Errorf("a shard has %d ids like %s, want about 1000", c.All, form)
			}
		})
	}
}

// colliding has 256 ids of every form, all in one shard.
var colliding = sync.OnceValue(func() []string {
	forms := []string{"%d", "%09d", "0f8fad5b-d9cb-469f-a165-%012x", "0f8fad5b-d9cb-469f-a165-%012x", "0F8FAD5B-d9cb-469f-a165-%012x", "%064x", "%0128d", "%0129d"}
	var ids []string
	var k idtable.Key
	for n := 0; len(ids) < 256; n++ {
		id := fmt.Sprintf(forms[len(ids)%len(forms)], n)
		if k.Set(id); idtable.Stripe(k.Hash) == 0 {
			ids = append(ids, id)
		}
	}
	return ids
})

// checkOperations plays two-byte operations on a set and on plain maps.
func checkOperations(t *testing.T, ops []byte) {
	type entry struct {
		gen   int
		value string
	}
	s, ids := newSet(), colliding()
	done, claims := map[string]entry{}, map[string]*ledger.Entry{}
	open := 0 // the number of closed generations
	check := func(id string) {
		value, gen := s.get(id, nil)
		want, isDone := done[id]
		if gen >= 0 != isDone || isDone && gen != want.gen || string(value) != want.value {
			t.Fatalf("%q is %q in generation %d; want %v, %v", id, value, gen, want, isDone)
		}
		if running, _ := s.running(id, true); running != (claims[id] != nil && !isDone) {
			t.Fatalf("%q: whether to wait is wrong", id)
		}
	}
	for op := range slices.Chunk(ops[:len(ops)&^1], 2) {
		id, value := ids[op[1]], strings.Repeat("v", int(op[0]>>4)%3*60)
		_, isDone := done[id]
		switch kind := op[0] & 15; {
		case kind < 3:
			s.put(id, value)
			done[id] = entry{open, value}
		case kind < 6:
			s.remove(id)
			delete(done, id)
		case kind < 14 && claims[id] != nil && op[0] >= 64:
			if kind < 11 {
				claims[id].End, done[id] = ledger.Succeeded, entry{open, claims[id].Fingerprint}
			}
			s.finish(claims[id])
			delete(claims, id)
		case kind < 14:
			e := &ledger.Entry{ID: id, Fingerprint: value}
			s.claim(e)
			if (e.State == ledger.Acquired) != (!isDone && claims[id] == nil) || (e.State == ledger.Busy) != (!isDone && claims[id] != nil) {
				t.Fatalf("the claim of %q is in state %d", id, e.State)
			}
			if e.State == ledger.Acquired {
				claims[id] = e
			}
		case kind == 14 && op[1] < 64 && open+1 < idtable.MaxGenerations:
			s.closeGeneration()
			open++
		case kind == 15 && op[1] < 4 && open > int(op[1]):
			n, before := open-int(op[1]), len(done)
			for id, e := range done {
				if done[id] = (entry{e.gen - n, e.value}); e.gen < n {
					delete(done, id)
				}
			}
			if open -= n; s.drop(n) != before-len(done) {
				t.Fatalf("the number dropped is not %d", before-len(done))
			}
		case kind == 15 && op[1] < 16 && open > int(op[0]>>4)+1:
			for id, e := range done {
				if e.gen > int(op[0]>>4) {
					done[id] = entry{e.gen - 1, e.value}
				}
			}
			s.each(func(ids *idtable.Generations) { ids.MergeClosed(int(op[0] >> 4)) })
			open--
		case kind == 15 && op[1] < 64:
			want := idtable.Census{All: len(done)}
			for _, e := range done {
				if e.gen < open {
					want.Closed[e.gen]++
				}
			}
			if got := s.count(); got != want {
				t.Fatalf("the census is %v, want %v", got, want)
			}
		}
		check(id)
	}
	for _, id := range ids {
		check(id)
	}
}

func randomOperations(seed byte, n int) []byte {
	ops := make([]byte, 2*n)
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(ops)
	return ops
}

func TestSetAgreesWithAMap(t *testing.T) {
	for seed := range byte(8) {
		ops := randomOperations(seed, 30_000)
		for i := 1; i < len(ops); i += 2 {
			ops[i] >>= seed % 4 * 2 // with fewer ids, the shard drains more often
		}
		checkOperations(t, ops)
	}
}

func FuzzSet(f *testing.F) {
	for seed := range byte(4) {
		f.Add(randomOperations(seed, 300))
	}
	f.Fuzz(checkOperations)
}

func TestACrowdClosesEachGenerationOnce(t *testing.T) {
	const workers, each = 2000, 100
	s := &InMemoryStore{MaxIDs: workers * each}
	var wg sync.WaitGroup
	for w := range workers {
		wg.Go(func() {
			for i := range each {
				_ = s.Remember(t.Context(), fmt.Sprint(w, "/", i))
			}
		})
	}
	if wg.Wait(); s.ids.Load().gen.Load() > 100 {
		t.Errorf("%d generations were closed, want about 30", s.ids.Load().gen.Load())
	}
}
