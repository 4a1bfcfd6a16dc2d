package idempotency

// An idSet is an exact set of ids in 64 shards, chosen by a seeded maphash.
//
// Glossary:
//
//   - entry: an id in a shard's log, running (claimed) or done.
//   - ticket: where a claim's entry was put, so that finishing needs no lookup.
//   - generation: the ids that became done between two increments of idSet.gen.
//     Ids expire and are evicted a generation at a time, across all shards.
//   - span: one generation's stretch of one shard's log. The last is open.
//
// Invariants:
//
//   - An id has at most one running entry and at most one done entry.
//   - Only its owner ends a running entry; dropping a span moves it.
//   - A done entry lies in the span of the generation in which it became done.
//   - A ticket is good while its shard's epoch is unchanged: its entry is then
//     where it was put, in the open span, and the id has no done entry.

import (
	"math"
	"math/bits"
	"slices"
	"sort"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/idempotency/idempotency/internal/idlog"
)

const (
	shardCount = 64
	cacheLine  = 64
)

type idSet struct {
	// The allocator puts an 8-byte header before an object of this size.
	_      [cacheLine - 8]byte
	shards [shardCount]paddedShard
	gen    atomic.Uint64
}

type paddedShard struct {
	_ [(cacheLine - unsafe.Sizeof(shard{})%cacheLine) % cacheLine]byte
	shard
}

type shard struct {
	mu      sync.Mutex // guards the rest
	gen     uint64     // of the open span
	open    int32      // done entries in the open span
	epoch   uint32
	waiters map[uint64]chan struct{} // by stripe; closed when such a claim ends
	log     idlog.Log
	closed  []span // oldest first; none is empty
}

type span struct {
	gen  uint64
	end  uint32
	done int32
}

type ticket struct {
	stripe     uint64
	pos, epoch uint32
}

func (s *idSet) lock(stripe uint64) *shard {
	sh := &s.shards[stripe%shardCount].shard
	sh.mu.Lock()
	return sh
}

// lockID makes k the key of id, and locks its shard.
func (s *idSet) lockID(id string, k *idlog.Key) (sh *shard, stripe uint64) {
	stripe = idlog.Stripe(id)
	k.Set(id, stripe)
	return s.lock(stripe), stripe
}

// get reports whether id is done, and appends its value to buf.
func (s *idSet) get(id string, buf []byte) ([]byte, bool) {
	var k idlog.Key
	sh, _ := s.lockID(id, &k)
	pos, state := sh.log.Find(&k, idlog.Done)
	if state != 0 {
		buf = append(buf, sh.log.Value(pos)...)
	}
	sh.mu.Unlock()
	return buf, state != 0
}

// put makes id done. It returns the size of the shard's open span.
func (s *idSet) put(id, value string) int32 {
	var k idlog.Key
	sh, stripe := s.lockID(id, &k)
	defer sh.mu.Unlock()
	return sh.put(&k, stripe, value, s.gen.Load())
}

// remove undoes put.
func (s *idSet) remove(id string) {
	var k idlog.Key
	sh, _ := s.lockID(id, &k)
	defer sh.mu.Unlock()
	if sh.remove(&k) {
		sh.shrink()
	}
}

// claim gives d a running entry, unless its id has an entry already.
func (s *idSet) claim(d *delivery) {
	var k idlog.Key
	d.ticket.stripe = idlog.Stripe(d.id)
	k.Set(d.id, d.ticket.stripe)
	s.claimKey(d, &k)
}

// claimAhead is how many claims of a batch wait for memory together.
const claimAhead = 16

// claimAll is claim for the unknown ones among up to claimAhead deliveries. In a
// large set, half a claim's time goes on one cache miss, so it starts them all
// first. Only here are several locks held at once, and they are taken in order.
func (s *idSet) claimAll(ds []delivery) {
	var keys [claimAhead]idlog.Key
	var shards uint64
	for i := range ds {
		d := &ds[i]
		d.ticket.stripe = idlog.Stripe(d.id)
		keys[i].Set(d.id, d.ticket.stripe)
		shards |= 1 << (d.ticket.stripe % shardCount)
	}
	for rest := shards; rest != 0; rest &= rest - 1 {
		s.shards[bits.TrailingZeros64(rest)].mu.Lock()
	}
	for i := range ds {
		s.shards[ds[i].ticket.stripe%shardCount].log.Prefetch(&keys[i])
	}
	for rest := shards; rest != 0; rest &= rest - 1 {
		s.shards[bits.TrailingZeros64(rest)].mu.Unlock()
	}
	for i := range ds {
		if ds[i].state == unknown {
			s.claimKey(&ds[i], &keys[i])
		}
	}
}

func (s *idSet) claimKey(d *delivery, k *idlog.Key) {
	sh := s.lock(d.ticket.stripe)
	pos, state := sh.log.Find(k, idlog.Running|idlog.Done)
	if state == idlog.Running { // Remember may have added a done entry beside it
		d.state = running
		pos, state = sh.log.Find(k, idlog.Done)
	}
	switch {
	case state == idlog.Done && d.fingerprint == "":
		d.state = done
	case state == idlog.Done:
		d.state = doneWith(sh.log.Value(pos), d.fingerprint)
	case d.state != running:
		sh.advance(s.gen.Load())
		d.state, d.ticket.pos, d.ticket.epoch = acquired, sh.log.Add(k, idlog.Running, d.fingerprint), sh.epoch
	}
	sh.mu.Unlock()
}

// finish ends d's claim. If the id is now done, it returns the size of the
// shard's open span.
func (s *idSet) finish(d *delivery, succeeded bool) (open int32) {
	sh := s.lock(d.ticket.stripe)
	gen := s.gen.Load()
	sh.advance(gen)
	if succeeded && d.ticket.epoch == sh.epoch {
		sh.log.Finish(d.ticket.pos)
		sh.open++
		open = sh.open
	} else {
		open = sh.finishSlowly(d, succeeded, gen)
	}
	if sh.waiters != nil {
		sh.wake(d.ticket.stripe)
	}
	sh.mu.Unlock()
	return open
}

func (sh *shard) finishSlowly(d *delivery, succeeded bool, gen uint64) int32 {
	var k idlog.Key
	pos := d.ticket.pos
	if d.ticket.epoch != sh.epoch {
		k.Set(d.id, d.ticket.stripe)
		pos, _ = sh.log.Find(&k, idlog.Running)
	}
	sh.log.Kill(pos)
	if succeeded {
		return sh.put(&k, d.ticket.stripe, d.fingerprint, gen)
	}
	sh.shrink()
	return 0
}

// changed returns a channel that is closed when the claim on id may have
// ended, or nil if it has.
func (s *idSet) changed(id string) <-chan struct{} {
	var k idlog.Key
	sh, stripe := s.lockID(id, &k)
	defer sh.mu.Unlock()
	_, isRunning := sh.log.Find(&k, idlog.Running)
	if _, isDone := sh.log.Find(&k, idlog.Done); isRunning == 0 || isDone != 0 {
		return nil
	}
	if sh.waiters == nil {
		sh.waiters = map[uint64]chan struct{}{}
	}
	if sh.waiters[stripe] == nil {
		sh.waiters[stripe] = make(chan struct{})
	}
	return sh.waiters[stripe]
}

func (sh *shard) wake(stripe uint64) {
	if c := sh.waiters[stripe]; c != nil {
		close(c)
		if delete(sh.waiters, stripe); len(sh.waiters) == 0 {
			sh.waiters = nil
		}
	}
}

func (sh *shard) put(k *idlog.Key, stripe uint64, value string, gen uint64) int32 {
	sh.advance(gen)
	if _, state := sh.log.Find(k, idlog.Running|idlog.Done); state != 0 {
		if _, state := sh.log.Find(k, idlog.Running); state != 0 {
			sh.epoch++
			sh.wake(stripe)
		}
		if sh.remove(k) {
			sh.log.Find(k, idlog.Done) // for Add
		}
	}
	sh.log.Add(k, idlog.Done, value)
	sh.open++
	sh.shrink()
	return sh.open
}

func (sh *shard) remove(k *idlog.Key) bool {
	pos, state := sh.log.Find(k, idlog.Done)
	if state == 0 {
		return false
	}
	sh.log.Kill(pos)
	i := sort.Search(len(sh.closed), func(i int) bool { return sh.log.Before(pos, sh.closed[i].end) })
	if i == len(sh.closed) {
		sh.open--
	} else if sh.closed[i].done--; sh.closed[i].done == 0 {
		sh.closed = slices.Delete(sh.closed, i, i+1)
	}
	return true
}

// advance makes the open span that of generation gen.
func (sh *shard) advance(gen uint64) {
	if sh.gen != gen {
		if sh.open > 0 {
			sh.closed = append(sh.closed, span{sh.gen, sh.log.End(), sh.open})
		}
		sh.gen, sh.open = gen, 0
		sh.epoch++
	}
}

// shrink gives back the storage of a shard that has mostly drained.
func (sh *shard) shrink() {
	if !sh.log.Wasteful() {
		return
	}
	sh.epoch++
	sh.closed = append([]span(nil), sh.closed...)
	marks := make([]*uint32, len(sh.closed))
	for i := range marks {
		marks[i] = &sh.closed[i].end
	}
	sh.log.Compact(marks)
}

// each visits the shards, each locked in turn and brought up to date.
func (s *idSet) each(visit func(*shard)) {
	for i := range uint64(shardCount) {
		sh := s.lock(i)
		sh.advance(s.gen.Load())
		visit(sh)
		sh.mu.Unlock()
	}
}

// A census counts done ids.
type census struct {
	all      int
	oldest   uint64 // the first closed generation that has any
	inOldest int
	fullest  int // bytes in the largest shard
}

func (s *idSet) count() census {
	c := census{oldest: math.MaxUint64}
	s.each(func(sh *shard) {
		c.all += int(sh.open)
		c.fullest = max(c.fullest, sh.log.Bytes())
		for _, sp := range sh.closed {
			c.all += int(sp.done)
			if sp.gen < c.oldest {
				c.oldest, c.inOldest = sp.gen, 0
			}
			if sp.gen == c.oldest {
				c.inOldest += int(sp.done)
			}
		}
	})
	return c
}

// closeGeneration starts a new generation and returns the one that it ended.
func (s *idSet) closeGeneration() uint64 { return s.gen.Add(1) - 1 }

// drop removes the ids of the closed generations up to gen, and counts them.
func (s *idSet) drop(gen uint64) (dropped int) {
	s.each(func(sh *shard) {
		n := 0
		for ; n < len(sh.closed) && sh.closed[n].gen <= gen; n++ {
			dropped += int(sh.closed[n].done)
		}
		if n > 0 {
			sh.log.DropBefore(sh.closed[n-1].end)
			sh.closed = slices.Delete(sh.closed, 0, n)
			sh.shrink()
		}
	})
	return dropped
}
