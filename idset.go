package idempotency

// An idSet is an exact set of ids in 64 shards, chosen by a seeded maphash.
//
// Glossary:
//
//   - entry: an id in a shard's table, running (claimed) or done.
//   - ticket: where a claim's entry was put, so that finishing needs no lookup.
//   - generation: the ids that became done between two increments of idSet.gen.
//     Ids expire and are evicted a generation at a time, across all shards. The
//     newest generation is open. A done entry's rank is its generation's place.
//
// Invariants:
//
//   - An id has at most one running entry and at most one done entry.
//   - Only its owner ends a running entry.
//   - A ticket is good while its shard's epoch is unchanged: its entry is then
//     where it was put, and the id has no done entry.

import (
	"math/bits"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/idempotency/idempotency/internal/idtable"
)

const (
	shardCount = 64
	cacheLine  = 64
)

type idSet struct {
	// The allocator puts an 8-byte header before an object of this size.
	_      [cacheLine - 8]byte
	shards [shardCount]paddedShard
	gen    atomic.Uint32
}

type paddedShard struct {
	shard
	_ [3*cacheLine - unsafe.Sizeof(shard{})]byte
}

type shard struct {
	mu      sync.Mutex               // guards the rest
	gen     uint32                   // the last that this shard has heard of
	older   idtable.Rank             // generations before the open one
	dropped idtable.Rank             // generations before those, still in the table
	open    int                      // done ids in the open generation
	waiters map[uint64]chan struct{} // by hash; closed when such a claim ends
	ids     idtable.Set
	closed  []int // done ids in each older generation; none past its end
}

type ticket struct {
	hash  uint64
	place idtable.Place
	epoch uint32
}

func (s *idSet) shard(hash uint64) *shard { return &s.shards[idtable.Stripe(hash)].shard }

func (s *idSet) lock(hash uint64) *shard {
	sh := s.shard(hash)
	sh.mu.Lock()
	s.refresh(sh)
	return sh
}

// refresh must follow the locking of a shard.
func (s *idSet) refresh(sh *shard) {
	if s.gen.Load() != sh.gen || sh.dropped > 0 {
		s.catchUp(sh)
	}
}

// lockID makes k the key of id, and locks its shard.
func (s *idSet) lockID(id string, k *idtable.Key) *shard {
	k.Set(id)
	return s.lock(k.Hash)
}

// get reports whether id is done, and appends its value to buf.
func (s *idSet) get(id string, buf []byte) ([]byte, bool) {
	var k idtable.Key
	sh := s.lockID(id, &k)
	place, rank := sh.ids.Find(&k, idtable.Done)
	if rank != 0 {
		buf = append(buf, sh.ids.Value(place)...)
	}
	sh.mu.Unlock()
	return buf, rank != 0
}

// put makes id done. It returns the shard's share of the open generation.
func (s *idSet) put(id, value string) int {
	var k idtable.Key
	sh := s.lockID(id, &k)
	defer sh.mu.Unlock()
	return sh.put(&k, value)
}

// remove undoes put.
func (s *idSet) remove(id string) {
	var k idtable.Key
	sh := s.lockID(id, &k)
	defer sh.mu.Unlock()
	sh.remove(&k)
}

// claim gives d a running entry, unless its id has an entry already. k is the
// id's key, if the caller has it.
func (s *idSet) claim(d *delivery, k *idtable.Key) {
	if k == nil {
		k = new(idtable.Key)
		k.Set(d.id)
	}
	sh := s.shard(k.Hash) // lock, without the call
	sh.mu.Lock()
	s.refresh(sh)
	d.ticket.hash = k.Hash
	place, rank := sh.ids.Find(k, idtable.Any)
	if rank == idtable.Running { // Remember may have added a done entry beside it
		d.state = running
		place, rank = sh.ids.Find(k, idtable.Done)
	}
	switch {
	case rank != 0 && d.fingerprint == "":
		d.state = done
	case rank != 0:
		d.state = doneWith(sh.ids.Value(place), d.fingerprint)
	case d.state != running:
		d.ticket.place = sh.ids.Add(k, idtable.Running, d.fingerprint)
		d.state, d.ticket.epoch = acquired, sh.ids.Epoch
	}
	sh.mu.Unlock()
}

// claimAhead is how many claims of a batch wait for memory together.
const claimAhead = 16

// claimAll is claim for the unknown ones among up to claimAhead deliveries. In a
// large set each waits for memory, so it starts all those reads first. Only here
// are several locks held at once, and they are taken in order.
func (s *idSet) claimAll(ds []delivery) {
	var keys [claimAhead]idtable.Key
	var shards uint64
	for i := range ds {
		keys[i].Set(ds[i].id)
		shards |= 1 << idtable.Stripe(keys[i].Hash)
	}
	for rest := shards; rest != 0; rest &= rest - 1 {
		s.shards[bits.TrailingZeros64(rest)].mu.Lock()
	}
	for i := range ds {
		s.shard(keys[i].Hash).ids.Prefetch(&keys[i])
	}
	for rest := shards; rest != 0; rest &= rest - 1 {
		s.shards[bits.TrailingZeros64(rest)].mu.Unlock()
	}
	for i := range ds {
		if ds[i].state == unknown {
			s.claim(&ds[i], &keys[i])
		}
	}
}

// finish ends d's claim. If the id is now done, it returns as put does.
func (s *idSet) finish(d *delivery, succeeded bool) (open int) {
	sh := s.lock(d.ticket.hash)
	if d.ticket.epoch != sh.ids.Epoch {
		sh.reissue(d, succeeded)
	}
	if succeeded {
		sh.ids.Finish(d.ticket.place, idtable.Oldest+sh.older)
		sh.open++
		open = sh.open
	} else {
		sh.ids.Remove(d.ticket.place)
	}
	if sh.waiters != nil {
		sh.wake(d.ticket.hash)
	}
	sh.mu.Unlock()
	return open
}

// reissue finds d's entry again. A success replaces what Remember put beside it.
func (sh *shard) reissue(d *delivery, succeeded bool) {
	var k idtable.Key
	if k.Set(d.id); succeeded {
		sh.remove(&k)
	}
	d.ticket.place, _ = sh.ids.Find(&k, idtable.Running)
}

// changed returns a channel that is closed when the claim on id may have
// ended, or nil if it has.
func (s *idSet) changed(id string) <-chan struct{} {
	var k idtable.Key
	sh := s.lockID(id, &k)
	defer sh.mu.Unlock()
	if !sh.has(&k, idtable.Running) || sh.has(&k, idtable.Done) {
		return nil
	}
	if sh.waiters == nil {
		sh.waiters = map[uint64]chan struct{}{}
	}
	if sh.waiters[k.Hash] == nil {
		sh.waiters[k.Hash] = make(chan struct{})
	}
	return sh.waiters[k.Hash]
}

func (sh *shard) wake(hash uint64) {
	if c := sh.waiters[hash]; c != nil {
		close(c)
		if delete(sh.waiters, hash); len(sh.waiters) == 0 {
			sh.waiters = nil
		}
	}
}

func (sh *shard) has(k *idtable.Key, want idtable.Rank) bool {
	_, rank := sh.ids.Find(k, want)
	return rank != 0
}

func (sh *shard) put(k *idtable.Key, value string) int {
	if sh.has(k, idtable.Any) {
		if sh.remove(k); sh.has(k, idtable.Running) {
			sh.ids.Epoch++
			sh.wake(k.Hash)
		}
	}
	sh.ids.Add(k, idtable.Oldest+sh.older, value)
	sh.open++
	return sh.open
}

func (sh *shard) remove(k *idtable.Key) {
	place, rank := sh.ids.Find(k, idtable.Done)
	switch rank {
	case 0:
		return
	case idtable.Oldest + sh.older:
		sh.open--
	default:
		sh.closed[rank-idtable.Oldest]--
	}
	if sh.ids.Remove(place); sh.ids.Len() == 0 {
		sh.closed = nil
	}
}
