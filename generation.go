package idempotency

// What an idSet does to whole generations. Its caller runs one of each, count,
// closeGeneration, drop and merge at a time.

import (
	"slices"

	"github.com/idempotency/idempotency/internal/idtable"
)

const maxGenerations = int(idtable.MaxRank - idtable.Oldest + 1)

// catchUp does what was left for the shard's next user, so that a delivery that
// evicts need not go through every shard's table.
func (s *idSet) catchUp(sh *shard) {
	if sh.dropped > 0 {
		sh.ids.Drop(sh.dropped)
		sh.dropped = 0
	}
	if gen := s.gen.Load(); gen != sh.gen { // by one: closeGeneration visits every shard
		if sh.open > 0 {
			sh.closed = append(append(sh.closed, make([]int, int(sh.older)-len(sh.closed))...), sh.open)
		}
		sh.gen, sh.older, sh.open = gen, sh.older+1, 0
	}
}

// each visits the shards, each locked in turn and brought up to date.
func (s *idSet) each(visit func(*shard)) {
	for i := range s.shards {
		sh := &s.shards[i].shard
		sh.mu.Lock()
		s.refresh(sh)
		visit(sh)
		sh.mu.Unlock()
	}
}

// A census counts done ids.
type census struct {
	all    int
	closed [maxGenerations]int // by generation, oldest first
}

func (s *idSet) count() (c census) {
	s.each(func(sh *shard) {
		c.all += sh.open
		for i, n := range sh.closed {
			c.all += n
			c.closed[i] += n
		}
	})
	return c
}

// closeGeneration starts a new generation, in all shards at one instant. With
// that one, there must be no more than maxGenerations.
func (s *idSet) closeGeneration() census {
	s.gen.Add(1)
	return s.count()
}

// drop removes the n oldest closed generations, and returns how many ids they
// had. A shard frees their memory when it is next locked.
func (s *idSet) drop(n int) (ids int) {
	s.each(func(sh *shard) {
		gone := sh.closed[:min(n, len(sh.closed))]
		for _, done := range gone {
			ids += done
		}
		if sh.closed = sh.closed[len(gone):]; len(sh.closed) == 0 {
			sh.closed = nil
		}
		sh.older, sh.dropped = sh.older-idtable.Rank(n), idtable.Rank(n)
	})
	return ids
}

// merge makes one generation of the ith and the next, which are closed.
func (s *idSet) merge(i int) {
	s.each(func(sh *shard) {
		if i+1 < len(sh.closed) {
			sh.closed[i+1] += sh.closed[i]
			sh.closed = slices.Delete(sh.closed, i, i+1)
		}
		sh.older--
		sh.ids.Merge(idtable.Oldest + idtable.Rank(i))
	})
}
