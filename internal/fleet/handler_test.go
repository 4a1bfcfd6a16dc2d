package fleet

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"time"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/ledger"
)

// A flaw is what a message does to its handler.
type flaw string

const (
	fails     flaw = "fails"
	transient flaw = "transient"
	poison    flaw = "poison"
	panics    flaw = "panics"
	exits     flaw = "exits"
	kills     flaw = "kills"
	miscounts flaw = "miscounts"
	endsTx    flaw = "ends its transaction"
)

var flaws = []flaw{fails, fails, fails, transient, poison, panics, panics, exits, kills, miscounts, endsTx}

var (
	errBoom    = errors.New("boom")
	errHandler = errors.New("the handler failed")
	errHook    = errors.New("the hook failed")
)

// A call is one run of a handler.
type call struct {
	items    []*item
	finished int     // how many leading items took effect
	reported int     // what a batch handler says of that
	err      error   // of the next item, or of the whole call
	results  []error // of a WrapEach handler
	panicked bool
	late     bool // its context had ended before it began
}

// run is the handler of every wrapper.
func (p *process) run(ctx context.Context, items []*item) *call {
	p.mu.Lock()
	defer p.mu.Unlock()
	c := &call{items: items, panicked: true, late: ctx.Err() != nil}
	if p.store == transactional {
		transactionOf(ctx).call = c
	}
	if p.dead() {
		return &call{err: errHandler}
	}
	p.log("%s runs %v", p.name, items)
	for _, it := range items {
		it.grant = p.grantOf(ctx, it)
		if p.checkRun(it, len(items)); it.grant != nil {
			it.grant.caller, it.grant.running = it.ctx, ctx
		}
	}
	defer func() {
		p.log("%s ran %v: %d finished, error %v, results %v, panic %v", p.name, items, c.finished, c.err, c.results, c.panicked)
		for _, it := range items {
			if it.returned = time.Now(); it.grant != nil {
				it.grant.running = nil
			}
		}
		if items[0].panicked = items[0].panicked || c.panicked; c.panicked || p.store != transactional {
			p.judge(ctx, c)
		}
	}()
	if p.wrapper == each {
		p.runEach(ctx, c)
	} else {
		p.runInOrder(ctx, c)
	}
	c.panicked = false
	return c
}

var errMiscount = errors.New("the handler lost count")

func (p *process) runEach(ctx context.Context, c *call) {
	for _, it := range c.items {
		err := p.work(ctx, it)
		if c.results = append(c.results, err); errors.Is(err, errMiscount) {
			c.err, c.results = err, make([]error, len(c.items)+1)
			return
		}
	}
	if errors.Join(c.results...) == nil && len(c.items)%2 == 0 {
		c.finished, c.results = len(c.items), nil
	}
}

func (p *process) runInOrder(ctx context.Context, c *call) {
	done := 0
	for done < len(c.items) && c.err == nil {
		if c.err = p.work(ctx, c.items[done]); c.err == nil {
			done++
		}
	}
	switch {
	case errors.Is(c.err, errMiscount) && p.store != transactional:
		c.reported = len(c.items) + done%2 // a failed flush, or nonsense
	case c.err == nil || !p.allOrNothing:
		c.finished, c.reported = done, done
	}
}

// work handles one message.
func (p *process) work(ctx context.Context, it *item) error {
	r := p.dice("work", it.body, it.id)
	if !p.spend(ctx, it, r.upTo(it.takes), r) {
		return fmt.Errorf("%w: %w", errHandler, ctx.Err())
	}
	if it.badRuns == 0 || p.dead() {
		return nil
	}
	it.badRuns--
	switch {
	case it.flaw == transient:
		return fmt.Errorf("%w: %w", errHandler, idempotency.ErrTransient)
	case it.flaw == poison:
		return fmt.Errorf("%w: %w", errHandler, idempotency.ErrPoison)
	case it.flaw == panics:
		panic(errBoom)
	case it.flaw == exits:
		runtime.Goexit()
	case it.flaw == kills && p.store != inMemory:
		for _, other := range it.items {
			if other != it && other.grant != nil && other.grant.running != nil {
				other.grant.bystander = true
			}
		}
		p.crash()
	case it.flaw == miscounts:
		return errMiscount
	case it.flaw == endsTx && p.store == transactional:
		return fmt.Errorf("%w: %w", idempotency.ErrPoison, ledger.ErrTxEnded)
	}
	return errHandler
}

// spend reports whether the time passed. The user's code heeds its context only sometimes.
func (p *process) spend(ctx context.Context, it *item, d time.Duration, r dice) bool {
	defer func() {
		p.thaw(r)
		it.returned = time.Now()
	}()
	heeds := r.percent(60)
	if deadline, ok := it.ctx.Deadline(); ok && !heeds && time.Until(deadline)+p.lease/2 < d {
		p.trouble(d) // it counts as hung
	}
	if heeds {
		return ctx.Err() == nil && p.pause(d, ctx.Done())
	}
	return p.pause(d, nil)
}

// duplicate is the hook OnDuplicate.
func (p *process) duplicate(ctx context.Context, it *item) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.require(p.dead() || p.handled(it), "%v was taken for a duplicate", it)
	return p.hook(ctx, "OnDuplicate", it)
}

// park is the hook DeadLetter.
func (p *process) park(ctx context.Context, it *item, cause error) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.dead() {
		return errHook
	}
	p.require(!it.offered, "%v went to DeadLetter twice in one delivery", it)
	it.offered = true
	grants := p.checkGivenUp(it, cause)
	err := p.hook(ctx, "DeadLetter", it)
	for _, g := range grants {
		g.parked = g.parked || err == nil
	}
	return err
}

func (p *process) hook(ctx context.Context, name string, it *item) (err error) {
	r := p.dice(name, it.body, it.id)
	p.log("%s gives %v to %s", p.name, it, name)
	if !p.spend(ctx, it, r.upTo(pick(r, p.lease/100, p.lease/100, p.lease/100, p.lease)), r) || p.stormy() && r.percent(20) {
		if it.failed = true; r.percent(20) {
			it.panicked = true
			panic(errBoom)
		}
		return errHook
	}
	it.accepted = true
	return nil
}
