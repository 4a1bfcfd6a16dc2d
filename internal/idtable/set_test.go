package idtable

import (
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"
)

func nth(n int) string {
	forms := [...]string{"0f8fad5b-d9cb-469f-a165-%012x", "%08x-d9cb-469f-a165-70867728950e", "%d", "orders/%d", "%064x"}
	return fmt.Sprintf(forms[n%len(forms)], n)
}

// A model is a Set beside a map.
type model struct {
	*testing.T
	set  Set
	want map[int]*modelEntry
}

type modelEntry struct {
	rank  Rank
	value string
	place Place
	epoch uint32
}

func (m *model) check(n int) {
	e := m.want[n]
	p, r := m.set.Find(key(nth(n)), Any)
	switch {
	case e == nil && r == 0:
	case e == nil || r != e.rank:
		m.Fatalf("%q has rank %d, want %+v", nth(n), r, e)
	case n%16 == 0 && string(m.set.Value(p)) != e.value: // seldom, as Value empties the queue
		m.Fatalf("%q has value %q, want %q", nth(n), m.set.Value(p), e.value)
	}
}

// placeOf uses the Place that Add returned for as long as that is allowed.
func (m *model) placeOf(n int) Place {
	if e := m.want[n]; e.epoch == m.set.Epoch {
		return e.place
	}
	p, _ := m.set.Find(key(nth(n)), Any)
	return p
}

// lower is what Drop and Merge do.
func (m *model) lower(above, by Rank, removeRest bool) {
	for n, e := range m.want {
		if e.rank > above {
			e.rank -= by
		} else if e.rank != Running && removeRest {
			delete(m.want, n)
		}
	}
}

// The set grows, churns and drains in turn, to sizes at which entries are queued
// and tables are replaced in many steps.
func TestSetAgreesWithAMap(t *testing.T) {
	const ids = 8000
	r := rand.New(rand.NewPCG(1, 2))
	m := model{T: t, want: map[int]*modelEntry{}}
	replacing, queueing := 0, 0
	for _, percentAdding := range []int{100, 50, 0, 90, 70, 70, 1, 100} {
		for i, n := 0, 0; i < 6*ids; i++ {
			if r.IntN(3) > 0 {
				n = r.IntN(ids)
			}
			switch e, adding := m.want[n], r.IntN(100) < percentAdding; {
			case e == nil && adding:
				e = &modelEntry{rank: Running, value: strings.Repeat("v", n%3*r.IntN(128))}
				e.place = m.set.Add(key(nth(n)), Running, e.value)
				m.want[n], e.epoch = e, m.set.Epoch
			case e != nil && !adding:
				m.set.Remove(m.placeOf(n))
				delete(m.want, n)
			case e != nil && e.rank == Running:
				e.rank = Oldest + Rank(r.UintN(uint(MaxRank-Running)))
				m.set.Finish(m.placeOf(n), e.rank)
			}
			if m.set.table.old != nil {
				replacing++
			}
			if m.set.queued > 0 {
				queueing++
			}
			if r.IntN(5000) == 0 || m.set.table.old != nil && r.IntN(100) == 0 {
				drop, merge := Rank(r.UintN(10)), Oldest+Rank(r.UintN(100))
				m.set.Drop(drop)
				m.lower(Running+drop, drop, true)
				m.set.Merge(merge)
				m.lower(merge, 1, false)
			}
			m.check(n)
		}
		for n := range ids {
			m.check(n)
		}
		if m.set.Len() != len(m.want) {
			t.Fatalf("Len is %d, want %d", m.set.Len(), len(m.want))
		}
	}
	if replacing < 500 || queueing < 500 {
		t.Errorf("only %d steps met a replacement, and %d the queue", replacing, queueing)
	}
}

func TestChurnKeepsMemoryAndProbesBounded(t *testing.T) {
	for _, size := range []int{10, 3000} {
		var s Set
		r, held := rand.New(rand.NewPCG(3, 4)), make([]int, size)
		for n := 1; n < 100_000; n++ {
			i := r.IntN(size)
			if p, rank := s.Find(key(nth(held[i])), Any); rank != 0 {
				s.Remove(p)
			}
			held[i] = n
			s.Add(key(nth(n)), Oldest, "")
			a, groups := s.table.arena, len(s.table.tags)
			if groups > max(size, smallTable) || a.size > 100*size+8*minChunk || int(s.table.spills) > 5*groups {
				t.Fatalf("%d ids have %d groups, %d spills and an arena of %d bytes", s.Len(), groups, s.table.spills, a.size)
			}
		}
	}
}

func TestStripesTogetherGrowSmoothly(t *testing.T) {
	for need := 1000; need < 4_000_000; need += need / 50 {
		groups := 0
		for stripe := range uint64(64) {
			size := rung(need, stripe)
			if groups += size; size < need {
				t.Fatalf("stripe %d got %d groups for %d", stripe, size, need)
			}
		}
		if share := float64(groups) / float64(64*need); share < 1.33 || share > 1.35 {
			t.Errorf("for %d groups each, the sets have %.3f times as many", need, share)
		}
	}
}

func TestAnIDThatComesAndGoesAllocatesLittle(t *testing.T) {
	k := key("a message that always fails")
	for _, size := range []int{0, 1, 6, 700, 5000} {
		var s Set
		for n := range size {
			s.Add(key(nth(n)), Oldest, "")
		}
		if n := testing.AllocsPerRun(1, func() {
			for range 10_000 {
				s.Remove(s.Add(k, Running, ""))
			}
		}); n > 20 {
			t.Errorf("beside %d ids, 10,000 rounds made %v allocations", size, n)
		}
	}
}

func TestFindEndsWhenEveryGroupHasSpilled(t *testing.T) {
	s := Set{table: newTable(3, nil)}
	for g := range s.table.tags {
		s.table.tags[g] = 0xff << 56
	}
	if _, r := s.Find(key("absent"), Any); r != 0 {
		t.Errorf("found rank %d", r)
	}
}
