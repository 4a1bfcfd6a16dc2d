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

	"github.com/idempotency/idempotency/internal/backoff"
	"github.com/idempotency/idempotency/internal/idtable"
	"github.com/idempotency/idempotency/internal/ledger"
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

	ids       atomic.Pointer[boundedSet]
	histories atomic.Pointer[boundedSet] // of ids that have failed
}

// NewInMemoryStore returns a store with the default settings.
func NewInMemoryStore() *InMemoryStore { return &InMemoryStore{} }

// Seen reports whether the id is remembered.
func (s *InMemoryStore) Seen(_ context.Context, messageID string) (seen bool, _ error) {
	if ids := s.ids.Load(); ids != nil {
		var fingerprint [short.Max]byte
		_, generation := ids.get(messageID, fingerprint[:0])
		seen = generation >= 0
	}
	return seen, nil
}

// Remember records the id, and starts its TTL afresh if it was there.
func (s *InMemoryStore) Remember(_ context.Context, messageID string) error {
	ids := s.use(&s.ids)
	ids.grew(ids.put(messageID, ""))
	s.setHistory(messageID, 0)
	return nil
}

// Forget removes the id and its count of failures. It leaves a running claim alone.
func (s *InMemoryStore) Forget(_ context.Context, messageID string) error {
	if ids := s.ids.Load(); ids != nil {
		ids.remove(messageID)
	}
	s.setHistory(messageID, 0)
	return nil
}

// Lookup tells what the store knows of an id. It changes nothing.
func (s *InMemoryStore) Lookup(_ context.Context, messageID string) (r Record, _ error) {
	if ids := s.ids.Load(); ids != nil {
		r.Running, _ = ids.running(messageID, false) // first, as a run ends by becoming done
		r.Failures = s.history(messageID).Failures()
		if expires := ids.expiry(messageID); !expires.IsZero() {
			r = Record{Done: true, Expires: expires}
		}
	}
	return r, nil
}

// Len returns the number of remembered ids.
func (s *InMemoryStore) Len() int {
	ids := s.ids.Load()
	if ids == nil {
		return 0
	}
	ids.mu.Lock()
	defer ids.mu.Unlock()
	return ids.count().All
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
	for _, set := range [...]*boundedSet{s.ids.Load(), s.histories.Load()} {
		if set != nil {
			set.purge()
		}
	}
}

func (s *InMemoryStore) claim(e *ledger.Entry) {
	s.use(&s.ids).claim(e)
	if e.History = 0; e.State == ledger.Acquired && s.histories.Load() != nil {
		e.History = s.history(e.ID)
	}
}

// release ends e's claim. The history changes first, while the claim protects it.
func (s *InMemoryStore) release(e *ledger.Entry) {
	if change := e.History.Change(e.End); change != 0 {
		s.setHistory(e.ID, e.History+change)
	}
	ids := s.ids.Load()
	if open := ids.finish(e); open > 0 {
		ids.grew(open)
	}
}

func (s *InMemoryStore) history(id string) ledger.History {
	var buf [8]byte
	if histories := s.histories.Load(); histories != nil {
		histories.get(id, buf[:0])
	}
	return ledger.History(binary.BigEndian.Uint64(buf[:]))
}

func (s *InMemoryStore) setHistory(id string, h ledger.History) {
	if h != 0 {
		histories := s.use(&s.histories)
		histories.grew(histories.put(id, string(binary.BigEndian.AppendUint64(make([]byte, 0, 8), uint64(h)))))
	} else if histories := s.histories.Load(); histories != nil {
		histories.remove(id)
	}
}

// memoryLedger is an InMemoryStore as a [ledger.Ledger].
type memoryLedger struct{ store *InMemoryStore }

func (l memoryLedger) Acquire(_ context.Context, entries []*ledger.Entry, _ *backoff.Timer) {
	for _, e := range entries {
		l.store.claim(e)
	}
}

func (l memoryLedger) Wait(ctx context.Context, entries []*ledger.Entry, patience *backoff.Timer) bool {
	if len(entries) > 1 {
		return patience.Sleep(ctx)
	}
	running, ended := l.store.ids.Load().running(entries[0].ID, true)
	return !running || patience.Await(ctx, ended)
}

func (memoryLedger) Run(ctx context.Context, _ []*ledger.Entry, handler func(context.Context) error) error {
	return handler(ctx)
}

func (l memoryLedger) Release(_ context.Context, entries []*ledger.Entry) {
	for _, e := range entries {
		if e.State == ledger.Acquired {
			l.store.release(e)
		}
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
func (b *boundedSet) evict(c *idtable.Census) {
	n := 0
	for ; n < len(b.ends) && c.All-c.Closed[n] >= b.maxIDs; n++ {
		c.All -= c.Closed[n]
	}
	if n > 0 {
		b.evicted.Add(uint64(b.drop(n)))
		b.ends = slices.Delete(b.ends, 0, n)
	} else if len(b.ends)+1 == idtable.MaxGenerations {
		b.mergeSmallest(c)
	}
}

// mergeSmallest frees a rank when Forget has left many small generations. None
// gets a later end: the timer closes at most 50, so there is a choice of others.
func (b *boundedSet) mergeSmallest(c *idtable.Census) {
	best, least := 0, math.MaxInt
	for i, end := range b.ends[:len(b.ends)-1] {
		if n := c.Closed[i] + c.Closed[i+1]; end.IsZero() && n < least {
			best, least = i, n
		}
	}
	b.each(func(ids *idtable.Generations) { ids.MergeClosed(best) })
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
	if b.count().All > 0 {
		b.startTimer()
	}
}

// expiry returns when a done id's TTL ends, or the zero time.
func (b *boundedSet) expiry(id string) time.Time {
	b.mu.Lock()
	defer b.mu.Unlock()
	_, generation := b.get(id, nil)
	if generation < 0 {
		return time.Time{}
	}
	for _, end := range b.ends[generation:] {
		if !end.IsZero() {
			return end.Add(b.ttl)
		}
	}
	return time.Now().Add(b.ttl)
}

func (b *boundedSet) purge() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.closeGeneration()
	b.drop(len(b.ends) + 1)
	b.ends = nil
	b.each(func(*idtable.Generations) {}) // frees the memory now
}
