package remote

import (
	"cmp"
	"context"
	"errors"
	"math"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/idempotency/idempotency/internal/backoff"
	"github.com/idempotency/idempotency/internal/group"
	"github.com/idempotency/idempotency/internal/ledger"
)

// A delivery is the ledger of one delivery at a time.
type delivery struct {
	*Store
	claims   map[*ledger.Entry]*claim
	lease    *lease    // renews the newest claims
	returned time.Time // when the handler last did
	forgiven bool      // a transaction has lost its connection
}

// A claim is one that a delivery has, or may have.
type claim struct {
	id      string
	token   int64
	deposit ledger.History // added in advance, and taken back unless the process dies
	stored  ledger.History // before the deposit
	lease   *lease         // nil until it is acquired
	retry   retry          // of its transaction

	// A request got no answer, so it may yet arrive. The token is then kept: asking
	// again finds the claim, and releasing it is done again later.
	unsure bool
}

// newClaim counts a crash as a failure of a message that was alone, and otherwise as
// a suspicion. The token's lowest bit says which, for Failures.
func (d *delivery) newClaim(id string, alone bool) *claim {
	c := &claim{id: id, token: 2 + 2*rand.Int64N(math.MaxInt64/2), deposit: ledger.Suspicion}
	if alone && d.Transactor == nil {
		c.token, c.deposit = c.token+1, ledger.Failure
	}
	return c
}

// Failures returns the failed runs in a stored tally, without the deposit of a claim
// that is still running.
func Failures(tally, token int64, running bool) int {
	h := ledger.History(tally)
	if running && (token&1 == 1 || h.Suspicions() == 0) {
		return max(h.Failures()-1, 0)
	}
	return h.Failures()
}

var (
	errNoAnswer = errors.New("the store left a claim unanswered")
	errLate     = errors.New("the lease ran out before the handler could start")
)

func (d *delivery) Acquire(ctx context.Context, entries []*ledger.Entry, patience *backoff.Timer) {
	if d.claims == nil {
		d.claims = map[*ledger.Entry]*claim{}
	}
	asking := ctx
	if left, counting := patience.Left(); counting {
		var cancel context.CancelFunc
		asking, cancel = context.WithTimeout(ctx, max(left, d.calls.Overdue))
		defer cancel()
	}
	var err error
	for chunk := range slices.Chunk(entries, group.MaxItems) {
		asked := time.Now()
		if err = d.ask(ctx, asking, chunk, cmp.Or(err, ctx.Err())); err != nil {
			patience.Start(asked)
		}
	}
}

// ask claims the entries in one call, or fails them with err if there is one already.
func (d *delivery) ask(ctx, asking context.Context, entries []*ledger.Entry, err error) error {
	requests, claims := make([]Request, len(entries)), make([]*claim, len(entries))
	for i, e := range entries {
		if claims[i] = d.claims[e]; claims[i] == nil {
			claims[i] = d.newClaim(e.ID, e.Alone)
		}
		requests[i] = Request{ID: e.ID, Token: claims[i].token, Add: int64(claims[i].deposit)}
	}
	asked, settled := time.Now(), true
	if err == nil {
		settled, err = d.calls.Do(asking, &d.claim, requests)
	}
	for i, e := range entries {
		c, r, wasRunning := claims[i], &requests[i], e.State == ledger.Busy && e.Err == nil
		c.lease.remove(c)
		c.lease, e.State, e.Err = nil, ledger.Busy, cmp.Or(err, r.Err)
		if e.Err == nil && (r.State < Acquired || r.State > Done) {
			e.Err = errNoAnswer
		}
		c.unsure = c.unsure || !settled || err == nil && e.Err != nil
		switch {
		case e.Err != nil && wasRunning && asking.Err() != nil:
			e.Err = nil // a question that was cut short says nothing about the store
		case e.Err != nil:
		case r.State == Done:
			e.State = ledger.DoneWith(r.Fingerprint, e.Fingerprint)
			delete(d.claims, e)
			continue
		case r.State == Acquired:
			c.stored, d.claims[e] = max(ledger.History(r.Tally)-c.deposit, 0), c
			e.State, e.History = ledger.Acquired, d.history(c)
			d.hold(ctx, c, asked)
		}
		if c.unsure {
			d.claims[e] = c
		}
	}
	if err == nil && ctx.Err() != nil { // the handler would have no time
		d.again(entries, ctx.Err())
	}
	return err
}

// again makes those entries Busy that were Acquired. They keep their tokens.
func (d *delivery) again(entries []*ledger.Entry, cause error) {
	for _, e := range entries {
		if e.State == ledger.Acquired {
			e.State, e.Err = ledger.Busy, cause
		}
	}
}

func (d *delivery) Wait(ctx context.Context, _ []*ledger.Entry, patience *backoff.Timer) bool {
	return patience.Sleep(ctx)
}

func (d *delivery) Run(ctx context.Context, entries []*ledger.Entry, handler func(context.Context) error) error {
	if d.Transactor != nil {
		return d.transact(ctx, entries, handler)
	}
	defer func() { d.returned = time.Now() }()
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	for _, e := range entries {
		if c := d.claims[e]; c != nil && !c.lease.protect(c, cancel) {
			d.again(entries, errLate)
			return ledger.ErrAgain
		}
	}
	return handler(ctx)
}
