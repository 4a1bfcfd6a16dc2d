package fleet

import (
	"context"
	"errors"
	"slices"
	"strings"
	"time"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/remote"
)

// A client is one process's way to the shared store.
type client struct {
	idempotency.Store
	remote.Room
	*process
}

func (c *client) Claim(ctx context.Context, claims []idempotency.Claim, _ time.Duration) error {
	return c.call(ctx, claim, claims)
}

func (c *client) Renew(ctx context.Context, claims []idempotency.Claim, _ time.Duration) error {
	return c.call(ctx, renew, claims)
}

func (c *client) Finish(ctx context.Context, claims []idempotency.Claim) error {
	return c.call(ctx, finish, claims)
}

// A mishap is what the network does to a call.
type mishap string

const (
	refused     mishap = "refused"
	dropped     mishap = "dropped"
	reset       mishap = "served, and then reset"
	unanswered  mishap = "served, and never answered"
	slow        mishap = "slow to arrive"
	slowAnswer  mishap = "slow to be answered"
	straggling  mishap = "reset, and served later"
	repeated    mishap = "served again later"
	partial     mishap = "failed for one id"
	clientPanic mishap = "met with a panic"
)

var (
	mishaps    = []mishap{refused, dropped, reset, unanswered, slow, slowAnswer, straggling, repeated, partial, clientPanic}
	errNetwork = errors.New("the network failed")
)

func (c *client) call(ctx context.Context, m method, claims []idempotency.Claim) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.checkCall(ctx, claims)
	least := slices.MinFunc(claims, func(a, b idempotency.Claim) int { return strings.Compare(a.ID, b.ID) })
	r := c.dice(string(m), c.name, least.ID)
	req := request{from: c.process, method: m, sent: time.Now()}
	if c.thaw(r); c.dead() {
		return errNetwork
	}
	var what mishap
	switch cutOff := time.Now().Before(c.cutOffUntil); {
	case cutOff && c.refusing:
		return errNetwork
	case cutOff:
		what = dropped
	case c.stormy() && r.percent(c.callFaults):
		what = pick(r, mishaps...)
	}
	if what != "" {
		c.log("%s: %s of %d with %s is %s", c.name, m, len(claims), least.ID, what)
		req.spoilt = true
		defer c.badCall()()
	}
	defer c.thaw(r)
	c.pause(r.upTo(c.latency), nil)
	err := c.carry(ctx, req, claims, what, r)
	c.pause(r.upTo(c.latency), nil)
	return err
}

func (c *client) carry(ctx context.Context, req request, claims []idempotency.Claim, what mishap, r dice) error {
	delay := r.upTo(pick(r, c.lease/10, c.lease, 2*c.lease))
	switch what {
	case clientPanic:
		panic(errNetwork)
	case slow:
		c.pause(delay, nil) // as a client that ignores its context
	case straggling, repeated:
		late, copies := req, slices.Clone(claims)
		late.echo = what == repeated
		c.after(delay, func() { late.serve(copies) })
	case partial:
		i := r.IntN(len(claims))
		req.serve(claims[:i])
		req.serve(claims[i+r.IntN(2):])
		claims[i].Err = errNetwork
		return nil
	}
	if what != refused && what != dropped && what != straggling {
		req.serve(claims)
	}
	switch what {
	case slowAnswer:
		c.pause(delay, nil)
	case dropped, unanswered:
		c.unlocked(func() { <-ctx.Done() })
		return ctx.Err()
	case refused, reset, straggling:
		return errNetwork
	}
	return nil
}
