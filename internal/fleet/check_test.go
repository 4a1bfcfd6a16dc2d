package fleet

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/ledger"
)

// checkCall holds the engine to its side of the Claimer contract.
func (f *fleet) checkCall(ctx context.Context, claims []idempotency.Claim) {
	_, ok := ctx.Deadline()
	f.require(ok, "a call has no deadline")
	for i, c := range claims {
		again := slices.ContainsFunc(claims[:i], func(earlier idempotency.Claim) bool { return earlier.ID == c.ID })
		f.require(!again && c.Token > 0, "a call has %s twice, or with a bad token", c.ID)
	}
}

// checkRun is called as the handler gets a message, in a call of the given size.
func (p *process) checkRun(it *item, size int) {
	p.require(!it.succeeded && !it.offered, "%v runs again in the delivery that settled it", it)
	p.require(it.id != "" || !p.requireKey, "%v runs without a key", it)
	g, a := it.grant, p.accounts[it.id]
	if g == nil || p.store == plain {
		return
	}
	for _, other := range a.grants {
		if other.running != nil || other.succeeded {
			p.require(other != g && (other.lapsed || g.lapsed), "%v runs a second time, though no lease lapsed and no record was lost", it)
		}
	}
	p.require(!g.spent(), "%v runs after its last attempt", it)
	p.require(!g.failed, "%v runs again under the claim that it failed with", it)
	p.require(size == 1 || g.before.Suspicions() == 0, "%v is under suspicion, and does not run alone", it)
	if p.store == shared {
		p.require(size == 1 || g.deposit.Failures() == 0, "a crash would count against %v, which is not alone", it)
		p.require(len(it.items) > 1 || g.deposit.Failures() == 1, "a crash would not count against %v", it)
	}
}

// checkRelease is called when the owner's release has left that tally.
func (f *fleet) checkRelease(a *account, tally ledger.History) {
	g := a.owner
	f.require(g.running == nil, "%s was released while its handler ran", a.id)
	f.require(!g.succeeded, "%s was released after its handler succeeded", a.id)
	// A claim that arrives again after its end is a new one to the store, and a
	// repeat of the first release may be what ends it.
	again := slices.ContainsFunc(a.granted(g.token), func(first *grant) bool { return first != g && (first.failed || first.suspected || first.parked) })
	if a.untold = a.untold || again && tally != g.before; a.untold || a.wiped {
		return
	}
	f.require(tally.Failures() == g.failuresAfter() || g.failed && f.mayForgive(g.caller) && tally == g.before, "%s has %d failures, and should have %d", a.id, tally.Failures(), g.failuresAfter())
	f.require(!g.suspected || tally.Suspicions() > 0, "%s is under no suspicion after its batch panicked", a.id)
}

// mayForgive allows for a failed transaction's being judged after one more renewal,
// by which time its caller may have cancelled it.
func (f *fleet) mayForgive(caller context.Context) bool {
	return f.store == transactional && errors.Is(caller.Err(), context.Canceled)
}

// checkLapse is called when a claim turns out not to have been kept or ended.
func (f *fleet) checkLapse(a *account) {
	g := a.owner
	// A batch goes on with its other messages, and cannot renew a claim that it has not heard of.
	unheard := g.spoilt && g.from.wrapper != single && g.caller == nil
	f.require(g.echo || unheard || a.wiped || g.from.troubled(g.sent, 1), "%s let its claim on %s lapse for no reason", g.from.name, a.id)
	if g.running != nil {
		f.require(f.store == transactional || g.running.Err() != nil, "%s lost %s, and its handler was not told", g.from.name, a.id)
		f.require(f.store == shared || !errors.Is(context.Cause(g.running), idempotency.ErrLeaseLost), "a lapse cancelled the transaction of %s", a.id)
	}
}

// checkGivenUp is called when a message goes to DeadLetter, or is refused for its
// failures. It returns the grants that this may have happened under.
func (p *process) checkGivenUp(it *item, cause error) (grants []*grant) {
	a := p.accounts[it.id]
	if !errors.Is(cause, idempotency.ErrExhausted) {
		p.require(it.poisoned || it.lastAttempt || it.failed && it.grant == nil && a != nil, "%v was given up, and did not fail by itself for the last time", it)
		if it.grant == nil {
			return nil
		}
		return []*grant{it.grant}
	}
	p.require(a.guilty || a.unlucky || a.untold, "%v is healthy, and was given up", it)
	if p.store == inMemory && !p.deadLetter { // the claim is over by now
		p.require(slices.ContainsFunc(a.grants, func(g *grant) bool { return g.failed && g.last() }), "%v was given up with attempts left", it)
		return nil
	} else if p.store == inMemory {
		p.grantInMemory(a)
	}
	for _, g := range a.grants {
		if g.from == p && g.spent() && (p.store == inMemory && g == a.owner || !g.sent.Before(it.began)) {
			grants = append(grants, g)
		}
	}
	p.require(len(grants) > 0, "%v was given up with attempts left", it)
	a.untold = a.untold || len(grants) > 1 && a.lapsed
	return grants
}

// handled reports whether the message's handler has succeeded, in any delivery.
func (f *fleet) handled(it *item) bool {
	a := f.accounts[it.id]
	return it.succeeded || a != nil && (a.handled[it.body] || !f.fingerprint && len(a.handled) > 0)
}

// checkDelivery is called when a wrapped handler has returned or panicked.
func (p *process) checkDelivery(d *delivery, results []error, returned bool) {
	if deadline, ok := d.ctx.Deadline(); ok {
		late := min(time.Since(deadline), time.Since(d.returned))
		p.require(late <= time.Second/2, "%s returned %v after its deadline", p.name, late)
	}
	if p.require(len(results) == len(d.items), "%d results for %v", len(results), d.items); p.observe {
		p.require(len(d.events) == len(d.items), "%d events for %v", len(d.events), d.items)
	}
	for i := 0; i < len(d.items) && p.failure == ""; i++ {
		if returned {
			p.checkResult(d.items[i], results[i])
		}
		if p.observe {
			p.checkEvent(d.items[i], d.events[i], results[i])
		}
	}
}

// orCopy reports whether ok holds for it, or for a copy whose result it may share.
func (f *fleet) orCopy(it *item, ok func(*item) bool) bool {
	return slices.ContainsFunc(it.items, func(other *item) bool {
		return ok(other) && (other == it || it.id != "" && other.id == it.id && (other.body == it.body || !f.fingerprint))
	})
}

// checkResult holds a delivery to the two rules: nil is earned, and an error has a reason.
func (p *process) checkResult(it *item, err error) {
	is := func(target error) bool { return errors.Is(err, target) }
	p.require(err == nil || !it.succeeded, "%v succeeded, and got %v", it, err)
	if p.deadLetter && (it.poisoned || it.lastAttempt && !p.mayForgive(it.ctx)) {
		p.require(it.offered, "%v should have gone to DeadLetter", it)
	}
	waitedOut := time.Since(it.began) >= cmp.Or(p.wait, p.lease*3/2)
	var ok bool
	switch {
	case err == nil:
		ok = p.handled(it) || p.orCopy(it, func(c *item) bool { return c.accepted })
	case is(errNoResult):
		ok = p.wrapper == batch
	case is(idempotency.ErrNoKey):
		ok = it.id == "" && p.requireKey
	case is(idempotency.ErrIDReused):
		ok = p.fingerprint && it.id != "" && (len(p.accounts[it.id].handled) > 1 || len(p.accounts[it.id].handled) == 1 && !p.handled(it))
	case is(idempotency.ErrExhausted):
		p.checkGivenUp(it, err)
		ok = !p.deadLetter
	case is(idempotency.ErrPoison):
		ok = !p.deadLetter && p.orCopy(it, func(c *item) bool { return c.poisoned })
	case is(idempotency.ErrInFlight):
		ok = it.ctx.Err() != nil || waitedOut
	case is(idempotency.ErrUnavailable):
		ok = it.ctx.Err() != nil || (waitedOut || p.store == plain) && p.troubled(it.began, 0)
	default:
		ok = p.orCopy(it, func(c *item) bool { return c.failed }) || it.ctx.Err() != nil && is(it.ctx.Err())
	}
	p.require(ok, "%v got the result %v for no reason", it, err)
}

func (p *process) checkEvent(it *item, e idempotency.Event, result error) {
	p.outcomes[e.Outcome]++
	ran := e.Outcome == idempotency.Ran || e.Outcome == idempotency.Unrecorded
	good := ran || e.Outcome == idempotency.Skipped || e.Outcome == idempotency.DeadLettered
	p.require(e.Key == it.id && ran == it.succeeded && (!ran || e.Attempt > 0), "%v has the event %+v", it, e)
	p.require(good == (result == nil) || errors.Is(result, errNoResult), "%v has the result %v and the event %+v", it, result, e)
	p.require(e.Waited >= 0 && e.Waited+e.InStore+e.InHandler <= time.Since(it.began), "%v took %v, and has the event %+v", it, time.Since(it.began), e)
	if it.grant != nil && e.Attempt > 0 && p.store != plain {
		p.require(e.Attempt == it.grant.attempt(), "%v was on attempt %d, and has the event %+v", it, it.grant.attempt(), e)
	}
	switch a := p.accounts[it.id]; {
	case e.Outcome == idempotency.Unrecorded:
		p.require(p.store != transactional && p.troubled(it.began, 0), "%v is unrecorded for no reason", it)
	case ran && a != nil && !a.wiped:
		seen, _ := p.memory.Seen(it.ctx, it.id)
		p.require(seen || p.record(it.id).Done, "%v is said to be recorded, and is not", it)
	}
}

// checkEnd is called when all should be quiet.
func (f *fleet) checkEnd() {
	f.require(f.broker.unsettled == 0, "%d messages were never settled", f.broker.unsettled)
	for id, a := range f.accounts {
		if f.store != inMemory {
			f.require(time.Now().After(f.record(id).Until), "%s is still being renewed", id)
			f.lapse(a)
			continue
		}
		r, _ := f.memory.Lookup(context.Background(), id)
		f.require(!r.Running && r.Done == (len(a.handled) > 0) && (r.Done || r.Failures == a.failures()), "%s ends as %+v", id, r)
	}
}
