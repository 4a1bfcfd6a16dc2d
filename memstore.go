package idempotency

import (
	"cmp"
	"context"
	"encoding/binary"
	"fmt"
	"math"
	"slices"
	"sync"
	"sync/atomic"
	"time"
	"weak"

	"github.com/idempotency/idempotency/internal/short"
)

// InMemoryStore is a [Store] for one process, and for tests. It forgets
// everything when the process ends.
//
// The zero value is ready to use. The settings are read at first use, and the
// store must not be copied after that. It owns no goroutine and needs no
// closing. Its methods are safe for concurrent use and never fail.
type InMemoryStore struct {
	// TTL is how long an id is kept: at least this, and at most about 5% longer.
	// Zero means 24 hours.
	TTL time.Duration

	// MaxIDs is how many of the newest ids are kept, whatever their age. Older
	// ones are evicted in groups, so Len can exceed it a little. Zero means 10
	// million.
	MaxIDs int

	ids     atomic.Pointer[boundedSet]
	tallies atomic.Pointer[boundedSet] // of ids that have failed; see delivery.tally
}

// NewInMemoryStore returns a store with the default settings.
func NewInMemoryStore() *InMemoryStore { return &InMemoryStore{} }

// Seen reports whether the id is remembered.
func (s *InMemoryStore) Seen(_ context.Context, messageID string) (seen bool, _ error) {
	if ids := s.ids.Load(); ids != nil {
		var fingerprint [short.Max]byte
		_, seen = ids.get(messageID, fingerprint[:0])
	}
	return seen, nil
}

// Remember records the id, and starts its TTL afresh if it was there.
func (s *InMemoryStore) Remember(_ context.Context, messageID string) error {
	ids := s.use(&s.ids)
	ids.grew(ids.put(messageID, ""))
	s.forgetTally(messageID)
	return nil
}

// Forget removes the id and its count of failures. It leaves a running claim alone.
func (s *InMemoryStore) Forget(_ context.Context, messageID string) error {
	if ids := s.ids.Load(); ids != nil {
		ids.remove(messageID)
	}
	s.forgetTally(messageID)
	return nil
}

// Len returns the number of remembered ids.
func (s *InMemoryStore) Len() int {
	ids := s.ids.Load()
	if ids == nil {
		return 0
	}
	ids.mu.Lock()
	defer ids.mu.Unlock()
	return ids.count().all
}

// Evicted returns the number of ids dropped for room before their TTL. A late
// copy of such a message runs again, so if this grows, raise MaxIDs.
func (s *InMemoryStore) Evicted() uint64 {
	if ids := s.ids.Load(); ids != nil {
		return ids.evicted.Load()
	}
	return 0
}

// Purge forgets every id and frees its memory. It leaves running claims alone.
func (s *InMemoryStore) Purge() {
	for _, set := range [...]*boundedSet{s.ids.Load(), s.tallies.Load()} {
		if set != nil {
			set.purge()
		}
	}
}

func (s *InMemoryStore) claim(d *delivery) {
	s.use(&s.ids).claim(d, nil)
	s.loadTally(d)
}

func (s *InMemoryStore) claimAll(ds []delivery) {
	s.use(&s.ids).claimAll(ds)
	for i := range ds {
		s.loadTally(&ds[i])
	}
}

// finish ends d's claim, and records the id if its handler succeeded.
func (s *InMemoryStore) finish(d *delivery) {
	if d.outcome != Ran {
		s.release(d)
		return
	}
	if d.tally != 0 {
		s.forgetTally(d.id)
	}
	ids := s.ids.Load()
	ids.grew(ids.finish(d, true))
}

// release ends d's claim. The tally changes first, while the claim protects it.
func (s *InMemoryStore) release(d *delivery) {
	if tally := d.tally + d.charge; d.tally != 0 && (tally == 0 || d.outcome == Ran) {
		s.forgetTally(d.id)
	} else if d.charge != 0 {
		var buf [8]byte
		binary.BigEndian.PutUint64(buf[:], uint64(tally))
		tallies := s.use(&s.tallies)
		tallies.grew(tallies.put(d.id, string(buf[:])))
	}
	s.ids.Load().finish(d, false)
}

func (s *InMemoryStore) loadTally(d *delivery) {
	if s.tallies.Load() != nil {
		s.lookUpTally(d)
	}
}

func (s *InMemoryStore) lookUpTally(d *delivery) {
	if d.state != acquired {
		return
	}
	var buf [8]byte
	if value, ok := s.tallies.Load().get(d.id, buf[:0]); ok {
		d.tally = int64(binary.BigEndian.Uint64(value))
	}
}

func (s *InMemoryStore) forgetTally(id string) {
	if tallies := s.tallies.Load(); tallies != nil {
		tallies.remove(id)
	}
}

// use returns one of the store's sets, which it makes on first use.
func (s *InMemoryStore) use(p *atomic.Pointer[boundedSet]) *boundedSet {
	if set := p.Load(); set != nil {
		return set
	}
	return s.create(p)
}

func (s *InMemoryStore) create(p *atomic.Pointer[boundedSet]) *boundedSet {
	set := new(boundedSet)
	if first := s.ids.Load(); first != nil {
		set.limits = first.limits
	} else {
		set.limits = s.limits()
	}
	p.CompareAndSwap(nil, set)
	return p.Load()
}

type limits struct {
	ttl    time.Duration
	maxIDs int
	share  int // a shard with this many new ids closes the generation
}

func (s *InMemoryStore) limits() limits {
	if s.TTL < 0 || s.MaxIDs < 0 {
		panic(fmt.Sprintf("idempotency: InMemoryStore has TTL %v and MaxIDs %d; make each positive, or 0 for its default", s.TTL, s.MaxIDs))
	}
	maxIDs := cmp.Or(s.MaxIDs, 10_000_000)
	// Len exceeds maxIDs by three generations at most, each a 24th of it or 1024 ids.
	return limits{ttl: cmp.Or(s.TTL, 24*time.Hour), maxIDs: maxIDs, share: max(maxIDs/24/shardCount, 16)}
}

// A boundedSet is an idSet that drops old generations, by age and for room.
// It reads no clock per id: a timer closes a generation and notes the time.
type boundedSet struct {
	idSet
	limits
	ticking atomic.Bool
	evicted atomic.Uint64

	mu   sync.Mutex  // held while counting or changing generations; guards ends
	ends []time.Time // of the closed generations; zero for one that was closed for its size
}

// grew follows each new id, with its shard's share of the open generation.
func (b *boundedSet) grew(open int) {
	if open >= b.share || !b.ticking.Load() {
		b.maintain(open)
	}
}

func (b *boundedSet) maintain(open int) {
	b.startTimer()
	if open < b.share {
		return
	}
	gen := b.gen.Load()
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.gen.Load() != gen {
		return // another caller closed it while this one waited
	}
	c := b.closeGeneration()
	b.ends = append(b.ends, time.Time{})
	b.evict(&c)
}

// evict follows the closing of a generation, and leaves room to close another.
func (b *boundedSet) evict(c *census) {
	n := 0
	for ; n < len(b.ends) && c.all-c.closed[n] >= b.maxIDs; n++ {
		c.all -= c.closed[n]
	}
	if n > 0 {
		b.evicted.Add(uint64(b.drop(n)))
		b.ends = slices.Delete(b.ends, 0, n)
	} else if len(b.ends)+1 == maxGenerations {
		b.mergeSmallest(c)
	}
}

// mergeSmallest frees a rank when Forget has left many small generations. None
// gets a later end: the timer closes at most 50, so there is a choice of others.
func (b *boundedSet) mergeSmallest(c *census) {
	best, least := 0, math.MaxInt
	for i, end := range b.ends[:len(b.ends)-1] {
		if n := c.closed[i] + c.closed[i+1]; end.IsZero() && n < least {
			best, least = i, n
		}
	}
	b.merge(best)
	b.ends = slices.Delete(b.ends, best, best+1)
}

// startTimer holds the set weakly, so that an abandoned store is collected. It
// makes a new timer each time, as resetting one from another synctest bubble is fatal.
func (b *boundedSet) startTimer() {
	if !b.ticking.CompareAndSwap(false, true) {
		return
	}
	set := weak.Make(b)
	// An id waits up to a period for its generation to end, and another to be dropped.
	time.AfterFunc(max(b.ttl/48, time.Millisecond), func() {
		if b := set.Value(); b != nil {
			b.expire()
		}
	})
}

func (b *boundedSet) expire() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.closeGeneration()
	now := time.Now()
	b.ends = append(b.ends, now)
	due := 0
	for i, end := range b.ends {
		if !end.IsZero() && now.Sub(end) >= b.ttl {
			due = i + 1
		}
	}
	b.drop(due)
	b.ends = slices.Delete(b.ends, 0, due)
	c := b.count()
	b.evict(&c)
	// In this order, an id that the count misses starts the timer itself.
	b.ticking.Store(false)
	if b.count().all > 0 {
		b.startTimer()
	}
}

func (b *boundedSet) purge() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.closeGeneration()
	b.drop(len(b.ends) + 1)
	b.ends = nil
	b.each(func(*shard) {}) // frees the memory now
}
