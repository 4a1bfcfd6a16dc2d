package idempotency

// An idSet is an exact set of ids in 64 shards, chosen by a seeded maphash.
//
// Glossary:
//
//   - entry: an id in a shard's table, running (claimed) or done.
//   - ticket: where a claim's entry was put, so that finishing needs no lookup.
//   - generation: the ids that became done between two increments of idSet.gen.
//     Ids expire and are evicted a generation at a time, across all shards. The
//     newest generation is open.
//
// Invariants:
//
//   - An id has at most one running entry and at most one done entry.
//   - Only its owner ends a running entry.
//   - A ticket is good while its shard's epoch is unchanged: its entry is then
//     where it was put, and the id has no done entry.
//   - One caller at a time counts, closes, drops or merges generations.

import (
	"math/bits"
	"sync"
	"sync/atomic"

	"github.com/idempotency/idempotency/internal/idtable"
	"github.com/idempotency/idempotency/internal/ledger"
)

const shardCount, cacheLine = 64, 64

type idSet struct {
	_      [cacheLine - 8]byte // the allocator puts an 8-byte header before an object of this size
	shards [shardCount]shard
	gen    atomic.Uint32
}

type shard struct {
	mu      sync.Mutex               // guards the rest
	waiters map[uint64]chan struct{} // by hash; closed when such a claim may have ended
	ids     idtable.Generations
	_       [(64 - bits.UintSize) / 32 * 20]byte // fills whole cache lines, which a test checks
}

func (s *idSet) lock(hash uint64) *shard {
	sh := &s.shards[idtable.Stripe(hash)]
	sh.mu.Lock()
	sh.ids.Advance(s.gen.Load())
	return sh
}

// lockID makes k the key of id, and locks its shard.
func (s *idSet) lockID(id string, k *idtable.Key) *shard {
	k.Set(id)
	return s.lock(k.Hash)
}

// get appends a done id's value to buf, and returns its generation, or -1.
func (s *idSet) get(id string, buf []byte) (_ []byte, generation int) {
	var k idtable.Key
	sh := s.lockID(id, &k)
	defer sh.mu.Unlock()
	place, rank := sh.ids.Find(&k, idtable.Done)
	if rank == 0 {
		return buf, -1
	}
	return append(buf, sh.ids.Value(place)...), int(rank - idtable.Oldest)
}

// put makes id done. It returns the shard's share of the open generation.
func (s *idSet) put(id, value string) int {
	var k idtable.Key
	sh := s.lockID(id, &k)
	defer sh.mu.Unlock()
	sh.wake(k.Hash)
	return sh.ids.Put(&k, value)
}

// remove undoes put.
func (s *idSet) remove(id string) {
	var k idtable.Key
	sh := s.lockID(id, &k)
	defer sh.mu.Unlock()
	sh.ids.Delete(&k)
}

// claim gives e a running entry, unless its id has an entry already.
func (s *idSet) claim(e *ledger.Entry) {
	var k idtable.Key
	k.Set(e.ID)
	sh := s.lock(k.Hash)
	place, rank := sh.ids.Find(&k, idtable.Any)
	running := rank == idtable.Running
	if running { // Remember may have added a done entry beside it
		place, rank = sh.ids.Find(&k, idtable.Done)
	}
	switch {
	case rank != 0 && e.Fingerprint == "":
		e.State = ledger.Done
	case rank != 0:
		e.State = ledger.DoneWith(sh.ids.Value(place), e.Fingerprint)
	case running:
		e.State = ledger.Busy
	default:
		place = sh.ids.Add(&k, idtable.Running, e.Fingerprint)
		e.State, e.Ticket = ledger.Acquired, ledger.Ticket{Hash: k.Hash, Place: uint32(place), Epoch: sh.ids.Epoch}
	}
	sh.mu.Unlock()
}

// finish ends e's claim. If the id is now done, it returns as put does.
func (s *idSet) finish(e *ledger.Entry) (open int) {
	sh, place := s.lock(e.Ticket.Hash), idtable.Place(e.Ticket.Place)
	if e.Ticket.Epoch != sh.ids.Epoch {
		var k idtable.Key
		if k.Set(e.ID); e.End == ledger.Succeeded {
			sh.ids.Delete(&k) // what Remember put beside it
		}
		place, _ = sh.ids.Find(&k, idtable.Running)
	}
	if e.End == ledger.Succeeded {
		e.State, open = ledger.Done, sh.ids.Complete(place)
	} else {
		e.State = ledger.Unknown
		sh.ids.Remove(place)
	}
	if sh.waiters != nil {
		sh.wake(e.Ticket.Hash)
	}
	sh.mu.Unlock()
	return open
}

// running reports whether id is claimed and not done. If asked, it then returns a
// channel that is closed when that may have changed.
func (s *idSet) running(id string, watch bool) (bool, <-chan struct{}) {
	var k idtable.Key
	sh := s.lockID(id, &k)
	defer sh.mu.Unlock()
	running := sh.ids.Has(&k, idtable.Running) && !sh.ids.Has(&k, idtable.Done)
	if running && watch && sh.waiters[k.Hash] == nil {
		if sh.waiters == nil {
			sh.waiters = map[uint64]chan struct{}{}
		}
		sh.waiters[k.Hash] = make(chan struct{})
	}
	return running, sh.waiters[k.Hash]
}

func (sh *shard) wake(hash uint64) {
	if c := sh.waiters[hash]; c != nil {
		close(c)
		if delete(sh.waiters, hash); len(sh.waiters) == 0 {
			sh.waiters = nil
		}
	}
}

// each visits the shards, each locked in turn and brought up to date.
func (s *idSet) each(visit func(*idtable.Generations)) {
	for i := range s.shards {
		sh := &s.shards[i]
		sh.mu.Lock()
		sh.ids.Advance(s.gen.Load())
		visit(&sh.ids)
		sh.mu.Unlock()
	}
}

func (s *idSet) count() (c idtable.Census) {
	s.each(func(ids *idtable.Generations) { ids.Count(&c) })
	return c
}

// closeGeneration starts a new generation, in all shards at one instant.
func (s *idSet) closeGeneration() idtable.Census {
	s.gen.Add(1)
	return s.count()
}

// drop removes the n oldest closed generations, and returns how many ids they had.
func (s *idSet) drop(n int) (dropped int) {
	s.each(func(ids *idtable.Generations) { dropped += ids.DropOldest(n) })
	return dropped
}
