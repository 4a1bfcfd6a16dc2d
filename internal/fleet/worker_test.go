package fleet

import (
	"context"
	"errors"
	"time"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/remote"
)

// A worker is a replica's settings, and the process that now runs it.
type worker struct {
	name                             string
	wrapper                          wrapperKind
	wait                             time.Duration
	room                             int
	latency                          time.Duration
	allOrNothing                     bool // its batch handler rolls back when it fails
	requireKey                       bool
	onDuplicate, deadLetter, observe bool
	process                          *process
}

type wrapperKind string

const (
	single wrapperKind = "Wrap"
	batch  wrapperKind = "WrapBatch"
	each   wrapperKind = "WrapEach"
)

// A process shares nothing with another but the store.
type process struct {
	*fleet
	*worker
	handle func(context.Context, []*item) []error
	life   context.Context
	kill   context.CancelFunc

	frozenUntil, cutOffUntil time.Time
	refusing                 bool // the outage gives errors, and not silence

	// What may excuse a lapse or a late answer.
	troubledUntil time.Time
	badCalls      []*time.Time // when each ended; zero while it lasts
}

// A delivery is one call of a wrapped handler.
type delivery struct {
	ctx             context.Context
	items           []*item
	events          []idempotency.Event
	began, returned time.Time // the latter is when the user's code last did
	panicked        bool      // the user's code did
	lostConnections int
}

// An item is a message within a delivery, and what the user's code did with it.
type item struct {
	*message
	*delivery
	grant                        *grant // of its last run
	succeeded, accepted, offered bool   // by the handler; by a hook; to DeadLetter
	failed                       bool   // a call that it was in did, or a hook
	poisoned, lastAttempt        bool   // its own failure was that
}

func (it *item) String() string { return it.id + ":" + it.body }

var errNoResult = errors.New("the delivery gave no result for the message")

func (f *fleet) hire(name string) {
	r := f.dice("worker", name, "")
	w := &worker{
		name: name, wrapper: pick(r, single, batch, each),
		wait: pick(r, 0, 0, 0, f.lease/4, -1), room: pick(r, 1, 2, 16),
		latency:      pick(r, 50*time.Microsecond, 2*time.Millisecond, 20*time.Millisecond),
		allOrNothing: r.percent(40) || f.store == transactional, requireKey: r.percent(30),
		onDuplicate: r.percent(30), deadLetter: r.percent(60), observe: r.percent(80),
	}
	if r.percent(15) {
		w.onDuplicate, w.deadLetter, w.observe = false, false, false
	}
	if f.store == transactional && w.wrapper == each {
		w.wrapper = batch
	}
	f.log("worker %+v", *w)
	f.workers = append(f.workers, w)
	f.boot(w)
	for range 1 + r.IntN(3) {
		limit := 1
		if w.wrapper != single {
			limit = 2 + r.IntN(6)
		}
		linger := r.upTo(f.lease / 20)
		go func() {
			for parcels := f.broker.fetch(limit, linger); parcels != nil; parcels = f.broker.fetch(limit, linger) {
				f.consume(w, parcels)
			}
		}()
	}
}

func (f *fleet) boot(w *worker) {
	p := &process{fleet: f, worker: w}
	p.life, p.kill = context.WithCancel(context.Background())
	p.handle, w.process = p.wrap(p.guard()), p
}

func (p *process) guard() idempotency.Guard[*item] {
	g := idempotency.Guard[*item]{
		Key: func(it *item) string { return it.id }, RequireKey: p.requireKey,
		MaxAttempts: p.maxAttempts, Lease: p.lease, Wait: p.wait,
	}
	c := &client{Store: &p.records, Room: remote.Room(func() int { return p.room }), process: p}
	switch p.store {
	case shared:
		g.Store = c
	case transactional:
		g.Store = transactor{c}
	case plain:
		g.Store = plainClient{p}
	case inMemory:
		g.Store = &p.memory
	}
	if p.fingerprint {
		g.Fingerprint = func(it *item) string { return it.body }
	}
	if p.onDuplicate {
		g.OnDuplicate = p.duplicate
	}
	if p.deadLetter {
		g.DeadLetter = p.park
	}
	if p.observe {
		g.Observe = func(ctx context.Context, e idempotency.Event) {
			d := ctx.Value(deliveryKey{}).(*delivery)
			d.events = append(d.events, e)
		}
	}
	return g
}

type deliveryKey struct{}

// wrap gives the three wrappers one shape: a result for each message.
func (p *process) wrap(g idempotency.Guard[*item]) func(context.Context, []*item) []error {
	switch p.wrapper {
	case single:
		h := g.Wrap(func(ctx context.Context, it *item) error { return p.run(ctx, []*item{it}).err })
		return func(ctx context.Context, items []*item) []error { return []error{h(ctx, items[0])} }
	case each:
		return g.WrapEach(func(ctx context.Context, items []*item) []error { return p.run(ctx, items).results })
	}
	h := g.WrapBatch(func(ctx context.Context, items []*item) (int, error) {
		c := p.run(ctx, items)
		return c.reported, c.err
	})
	return func(ctx context.Context, items []*item) []error {
		n, err := h(ctx, items)
		results := noResults(len(items))
		if clear(results[:n]); err != nil || n < len(items) {
			results[n] = err
		}
		return results
	}
}

func noResults(n int) []error {
	results := make([]error, n)
	for i := range results {
		results[i] = errNoResult
	}
	return results
}

// consume makes one delivery, and tells the broker how it went.
func (f *fleet) consume(w *worker, parcels []*parcel) {
	f.mu.Lock()
	defer f.mu.Unlock()
	p, d := w.process, &delivery{began: time.Now()}
	for _, parcel := range parcels {
		d.items = append(d.items, &item{message: parcel.message, delivery: d})
	}
	ctx, cancel := context.WithCancel(context.WithValue(p.life, deliveryKey{}, d))
	defer cancel()
	r, ending := f.dice("delivery", w.name, parcels[0].id), "no end"
	limit := r.upTo(pick(r, f.lease/50, f.lease, 2*f.lease))
	switch {
	case !f.stormy():
	case r.percent(10):
		ending = "cancellation"
		defer time.AfterFunc(limit, cancel).Stop()
	case r.percent(15):
		var stop context.CancelFunc
		ending = "deadline"
		ctx, stop = context.WithTimeout(ctx, limit)
		defer stop()
	}
	d.ctx = ctx
	f.log("%s gets %v (%s in %v)", w.name, d.items, ending, limit)

	results, done := noResults(len(parcels)), make(chan any)
	returned := false
	go func() { // of its own, as a handler may end it
		defer func() { done <- recover() }()
		results, returned = p.handle(ctx, d.items), true
	}()
	var panicked any
	f.unlocked(func() { panicked = <-done })
	f.require(panicked == nil || panicked == any(errBoom), "%s panicked: %v", w.name, panicked)
	if p.dead() {
		results = noResults(len(parcels))
	} else {
		f.log("%s returns %.80q for %v", w.name, results, d.items)
		f.require(returned || d.panicked, "%s did not return", w.name)
		p.checkDelivery(d, results, returned)
	}
	for i, parcel := range parcels {
		f.settle(parcel, results[i])
	}
}
