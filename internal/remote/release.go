package remote

import (
	"context"
	"slices"
	"time"

	"github.com/idempotency/idempotency/internal/backoff"
	"github.com/idempotency/idempotency/internal/detach"
	"github.com/idempotency/idempotency/internal/ledger"
)

// A delivery that has run nothing waits only so long for its releases, since the
// store may be down or the process stopping.
const unusedGrace = 100 * time.Millisecond

// Release goes on in the background if the delivery cannot wait. A release that
// fails is not reported: the lease ends it.
func (d *delivery) Release(ctx context.Context, entries []*ledger.Entry) {
	f, urgent := &finish{Store: d.Store, ctx: ctx}, true
	for _, e := range entries {
		c := d.claims[e]
		delete(d.claims, e)
		urgent = urgent && e.State == ledger.Busy
		if e.State, e.Err = ledger.Unknown, nil; e.End == ledger.Succeeded {
			e.State = ledger.Done
		}
		switch {
		case c == nil:
		case e.State == ledger.Done && d.Transactor != nil: // which has recorded it
			c.lease.remove(c)
		case e.State == ledger.Done:
			f.add(e, c, Request{State: Done, Fingerprint: e.Fingerprint})
		default:
			f.add(e, c, Request{Add: int64(c.stored.Change(e.End) - c.deposit - c.retry.excused)})
		}
	}
	if len(f.claims) > 0 {
		d.await(ctx, f, urgent || d.returned.IsZero() && ctx.Err() != nil)
	}
}

// await sends f, and gives its failures to the entries that were to be recorded.
func (d *delivery) await(ctx context.Context, f *finish, urgent bool) {
	overtime := ledger.Overtime(ctx, d.returned)
	var grace <-chan time.Time
	if urgent {
		grace = time.After(unusedGrace)
	}
	late := false
	if overtime == nil && grace == nil {
		_ = f.send()
	} else {
		select {
		case <-detach.Go(f.send):
		case <-overtime:
			late = true
		case <-grace:
			late = true
		}
	}
	for i, e := range f.entries {
		switch {
		case e.State != ledger.Done:
		case late:
			e.Err = ledger.ErrOvertime
		default:
			e.Err = f.failed[f.claims[i].token].Err
		}
	}
}

// A finish is the requests that end some claims.
type finish struct {
	*Store
	ctx      context.Context
	entries  []*ledger.Entry // which only the delivery touches
	claims   []*claim
	requests []Request
	strays   []Request         // releases of the claims that a late request may make afresh
	failed   map[int64]Request // by token, as copies in a batch have one id
}

func (f *finish) add(e *ledger.Entry, c *claim, r Request) {
	r.ID, r.Token = c.id, c.token
	f.entries, f.claims, f.requests = append(f.entries, e), append(f.claims, c), append(f.requests, r)
	if c.unsure && r.State != Done {
		f.strays = append(f.strays, Request{ID: c.id, Token: c.token, Add: -int64(c.deposit)})
	}
	// A record's claim is renewed until it lands. Any other may as well lapse.
	if c.lease.ending(c); r.State != Done {
		c.lease.remove(c)
	}
}

// send retries for a lease, or for the guard's Wait if that is longer and the
// caller is not stopping.
func (f *finish) send() error {
	ctx, single := context.WithoutCancel(f.ctx), false
	patience := backoff.Timer{Limit: max(f.Wait, f.Lease)}
	patience.Start(time.Now())
	for {
		var callErr error
		sendAll(f.requests, func(requests []Request) error {
			if single {
				callErr = f.calls.Single(ctx, &f.finish, requests)
			} else {
				_, callErr = f.calls.Do(ctx, &f.finish, requests)
			}
			return callErr
		})
		// A failure of some ids alone, such as a row's lock, would delay any call that they joined.
		single = callErr == nil
		f.requests = slices.DeleteFunc(f.requests, func(r Request) bool { return r.Err == nil })
		if f.ctx.Err() != nil {
			patience.Limit = f.Lease
		}
		if len(f.requests) == 0 || !patience.Sleep(ctx) {
			break
		}
	}
	for _, c := range f.claims {
		c.lease.remove(c)
	}
	if len(f.requests) > 0 {
		f.failed = map[int64]Request{}
	}
	for _, r := range f.requests {
		f.failed[r.Token] = r
	}
	f.releaseStrays(ctx)
	return nil
}

// releaseStrays keeps a claim that arrives late from lapsing, which would count as
// a crash of a handler that never ran. If the first release failed, the claim is
// likely to be the one that was used, and ends as that.
func (f *finish) releaseStrays(ctx context.Context) {
	if len(f.strays) == 0 {
		return
	}
	for i, stray := range f.strays {
		if first, ok := f.failed[stray.Token]; ok {
			f.strays[i].Add = first.Add
		}
	}
	for _, after := range [...]time.Duration{f.Lease / 4, f.Lease} {
		time.AfterFunc(after, func() {
			sendAll(slices.Clone(f.strays), func(requests []Request) error {
				_, err := f.calls.Do(ctx, &f.finish, requests)
				return err
			})
		})
	}
}
