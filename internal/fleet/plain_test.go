package fleet

import (
	"context"
	"time"
)

// A plainClient is one process's way to a shared store that has no claims.
type plainClient struct{ *process }

func (c plainClient) Seen(ctx context.Context, id string) (seen bool, err error) {
	err = c.call(ctx, "Seen", id, func() { seen = c.record(id).Done })
	return seen, err
}

func (c plainClient) Remember(ctx context.Context, id string) error {
	return c.call(ctx, "Remember", id, func() {
		a := c.accounts[id]
		c.require(len(a.handled) > 0, "%s was recorded, and its handler has not succeeded", id)
		if _ = c.records.Remember(ctx, id); a.recorded.IsZero() {
			a.recorded = time.Now()
		}
	})
}

func (c plainClient) Forget(ctx context.Context, id string) error { return c.records.Forget(ctx, id) }

// call heeds its context, as it may be on the goroutine of the delivery.
func (c plainClient) call(ctx context.Context, method, id string, serve func()) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	r, delay := c.dice(method, c.name, id), c.latency
	var what mishap
	if time.Now().Before(c.cutOffUntil) || time.Now().Before(c.frozenUntil) || c.stormy() && r.percent(c.callFaults) {
		what, delay = pick(r, refused, reset, slow), pick(r, delay, 2*c.lease)
		c.log("%s: %s of %s is %s", c.name, method, id, what)
		defer c.badCall()()
	}
	if ctx.Err() != nil || !c.pause(r.upTo(delay), ctx.Done()) || c.dead() || what == refused {
		return errNetwork
	}
	if serve(); what == reset {
		return errNetwork
	}
	return nil
}
