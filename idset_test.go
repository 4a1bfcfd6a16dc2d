package idempotency

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"testing"
	"unsafe"

	"github.com/idempotency/idempotency/internal/idlog"
)

func newSet() *idSet {
	s := NewInMemoryStore()
	return &s.use(&s.ids).idSet
}

func TestShardsFillWholeCacheLines(t *testing.T) {
	size := unsafe.Sizeof(paddedShard{})
	if size%cacheLine != 0 || size > 2*cacheLine {
		t.Errorf("a shard takes %d bytes", size)
	}
	if at := uintptr(unsafe.Pointer(&newSet().shards)); at%cacheLine != 0 {
		t.Errorf("the shards start at %#x", at)
	}
}

func TestIDsSpreadOverShards(t *testing.T) {
	s := newSet()
	for i := range 64_000 {
		s.put(fmt.Sprintf("00000000-0000-4000-8000-%012x", i), "")
	}
	s.each(func(sh *shard) {
		if sh.open < 750 || sh.open > 1250 {
			t.Errorf("a shard has %d ids, want about 1000", sh.open)
		}
	})
}

// colliding has 256 ids of every form, all in one shard. A quarter also share their
// tag and, in a small index, their bucket.
var colliding = sync.OnceValue(func() []string {
	forms := []string{"%d", "%d", "%d", "0f8fad5b-d9cb-469f-a165-%012x", "0F8FAD5B-d9cb-469f-a165-%012x", "%064x", "%0128d", "%0129d"}
	var ids []string
	for n := 0; len(ids) < 256; n++ {
		id, mask := fmt.Sprintf(forms[len(ids)%len(forms)], n), uint64(shardCount-1)
		if len(ids)%8 < 2 {
			mask |= 0xff00 | 1<<63
		}
		if idlog.Stripe(id)&mask == 0 {
			ids = append(ids, id)
		}
	}
	return ids
})

// checkOperations plays two-byte operations on a set and on plain maps.
func checkOperations(t *testing.T, ops []byte) {
	type entry struct {
		gen   uint64
		value string
	}
	s, ids := newSet(), colliding()
	done, claims := map[string]entry{}, map[string]*delivery{}
	check := func(id string) {
		value, ok := s.get(id, nil)
		if want, wantOK := done[id]; ok != wantOK || string(value) != want.value {
			t.Fatalf("%q is %q, %v; want %q, %v", id, value, ok, want.value, wantOK)
		}
		if _, isDone := done[id]; (s.changed(id) != nil) != (claims[id] != nil && !isDone) {
			t.Fatalf("%q: whether to wait is wrong", id)
		}
	}
	for op := range slices.Chunk(ops[:len(ops)&^1], 2) {
		id, value := ids[op[1]], strings.Repeat("v", int(op[0]>>4)%3*60)
		_, isDone := done[id]
		switch kind := op[0] & 15; {
		case kind < 3:
			s.put(id, value)
			done[id] = entry{s.gen.Load(), value}
		case kind < 6:
			s.remove(id)
			delete(done, id)
		case kind < 14 && claims[id] != nil && op[0] >= 64:
			if s.finish(claims[id], kind < 11); kind < 11 {
				done[id] = entry{s.gen.Load(), claims[id].fingerprint}
			}
			delete(claims, id)
		case kind < 14:
			d := &delivery{id: id, fingerprint: value}
			s.claim(d)
			if (d.state == acquired) != (!isDone && claims[id] == nil) || (d.state == running) != (!isDone && claims[id] != nil) {
				t.Fatalf("the claim of %q is in state %d", id, d.state)
			}
			if d.state == acquired {
				claims[id] = d
			}
		case kind == 14 && op[1] < 64:
			s.closeGeneration()
		case kind == 15 && op[1] < 8 && s.gen.Load() > uint64(op[1]):
			gen, before := s.gen.Load()-1-uint64(op[1]), len(done)
			for id, e := range done {
				if e.gen <= gen {
					delete(done, id)
				}
			}
			if dropped, c := s.drop(gen), s.count(); dropped != before-len(done) || c.all != len(done) {
				t.Fatalf("dropped %d of %d and kept %d, want %d", dropped, before, c.all, len(done))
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

func TestFullShardEvicts(t *testing.T) {
	s := NewInMemoryStore()
	set := s.use(&s.ids)
	set.shardBytes, set.spanIDs = 4096, 16
	for i := range 100_000 {
		_ = s.Remember(t.Context(), fmt.Sprint(i))
	}
	if c := set.count(); c.fullest > 4096+16*8 || c.all+int(s.Evicted()) != 100_000 {
		t.Errorf("a shard has %d bytes; %d ids were kept and %d evicted", c.fullest, c.all, s.Evicted())
	}
}
