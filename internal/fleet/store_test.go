package fleet

import (
	"context"
	"slices"
	"time"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/ledger"
	"github.com/idempotency/idempotency/internal/model"
)

// An account is what has really happened to an id.
type account struct {
	id       string
	handled  map[string]bool // the bodies whose handler succeeded, or committed
	grants   []*grant
	owner    *grant
	lock     *transaction
	recorded time.Time // first, in a plain store

	guilty  bool // it has failed by itself
	lapsed  bool // a claim on it has
	unlucky bool // one has lapsed that may be held against it
	wiped   bool // the store has lost its record
	untold  bool // a token was granted twice, so its count is not exact
}

// A grant is one claim, from when the store gave it until it ended or was taken over.
type grant struct {
	request
	token           int64
	before, deposit ledger.History
	lapsed          bool
	bystander       bool // another message of its call killed the process

	// What its holder did with it.
	caller                               context.Context // of the delivery, once it has run
	running                              context.Context // of the handler, while that runs
	succeeded, failed, suspected, parked bool
}

type method string

const (
	claim  method = "Claim"
	renew  method = "Renew"
	finish method = "Finish"
)

// A request is a call as it reaches the store.
type request struct {
	from   *process
	method method
	sent   time.Time
	spoilt bool // the call met with a mishap
	echo   bool // the network repeated it, which its sender cannot know
}

// serve passes claims to the model, and keeps the accounts by what that does.
func (req request) serve(claims []idempotency.Claim) {
	p, ctx := req.from, context.Background()
	for i := range claims {
		c, a := &claims[i], p.accounts[claims[i].ID]
		before := p.record(c.ID)
		switch {
		case req.method == claim && a.locked():
			c.State = idempotency.Running
		case req.method == claim:
			_ = p.records.Claim(ctx, claims[i:i+1], p.lease)
		case req.method == renew:
			_ = p.records.Renew(ctx, claims[i:i+1], p.lease)
		default:
			_ = p.records.Finish(ctx, claims[i:i+1])
		}
		switch after := p.record(c.ID); {
		case after.Done && !before.Done:
			p.log("%s records %s", p.name, a.id)
			p.require(len(a.handled) > 0, "%s was recorded, and its handler has not succeeded", a.id)
			a.owner = nil
		case after.Token == before.Token:
		case after.Token == 0:
			p.log("%s releases %s (token %d) with tally %d", p.name, a.id, c.Token%1000, after.Tally)
			p.checkRelease(a, ledger.History(after.Tally))
			a.owner = nil
		default:
			p.log("%s claims %s (token %d) with tally %d%+d", p.name, a.id, c.Token%1000, before.Tally, c.Add)
			p.lapse(a)
			a.owner = &grant{request: req, token: c.Token, before: ledger.History(max(before.Tally, 0)), deposit: ledger.History(c.Add)}
			a.grants = append(a.grants, a.owner)
			a.owner.echo = req.echo || time.Since(req.sent) > p.lease
		}
	}
}

// lapse notes that the claim on a, if there is one, was never ended.
func (f *fleet) lapse(a *account) {
	if a.owner != nil {
		f.checkLapse(a)
		a.owner.lapsed, a.lapsed = true, true
		a.unlucky = a.unlucky || a.owner.deposit.Failures() > 0 || f.store == transactional && !a.owner.bystander
	}
}

func (f *fleet) record(id string) (record model.Record) {
	f.records.Edit(id, func(r *model.Record) { record = *r })
	return record
}

// granted returns the grants that the token has had, oldest first.
func (a *account) granted(token int64) []*grant {
	return slices.DeleteFunc(slices.Clone(a.grants), func(g *grant) bool { return g.token != token })
}

// grantOf returns the claim under which the handler is getting it, or nil if none can be told.
func (p *process) grantOf(ctx context.Context, it *item) *grant {
	a := p.accounts[it.id]
	switch {
	case a == nil:
		return nil
	case p.store == inMemory:
		return p.grantInMemory(a)
	case p.store == plain: // which holds copies back only within a process, and keeps no count
		p.require(!slices.ContainsFunc(a.grants, func(g *grant) bool { return g.from == p && g.running != nil }), "%s runs %v twice at once", p.name, it)
		p.require(!a.recorded.Before(it.began) || a.recorded.IsZero(), "%v runs though it was recorded", it)
		a.grants = append(a.grants, &grant{request: request{from: p}})
		return a.grants[len(a.grants)-1]
	case p.store == transactional:
		return transactionOf(ctx).grants[it.id]
	case a.owner != nil && a.owner.from == p && time.Now().Before(p.record(it.id).Until) && !a.wiped:
		return a.owner
	}
	p.require(a.wiped || a.lapsed && p.record(it.id).Done, "%s runs %v without a claim", p.name, it)
	return nil
}

// grantInMemory stands for a claim that cannot be seen. It counts the failures itself.
func (p *process) grantInMemory(a *account) *grant {
	a.owner = &grant{request: request{from: p}, before: ledger.History(a.failures()) * ledger.Failure}
	a.grants = append(a.grants, a.owner)
	return a.owner
}

func (a *account) failures() int {
	if a.owner == nil {
		return 0
	}
	return a.owner.failuresAfter()
}

// failuresAfter returns the count that the grant's end must leave.
func (g *grant) failuresAfter() int {
	switch {
	case g.parked:
		return 0
	case g.failed:
		return g.before.Failures() + 1
	}
	return g.before.Failures()
}

// attempt returns the number of the run. A transaction's lapses count from the second on.
func (g *grant) attempt() int {
	if lapses := g.before.Suspicions(); g.from.store == transactional && lapses > 1 {
		return g.before.Failures() + lapses + 1
	}
	return g.before.Failures() + 1
}

func (g *grant) spent() bool { return g.from.maxAttempts > 0 && g.attempt() > g.from.maxAttempts }

func (g *grant) last() bool { return g != nil && g.attempt() == g.from.maxAttempts }
