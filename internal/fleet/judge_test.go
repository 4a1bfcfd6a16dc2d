package fleet

import (
	"context"
	"errors"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/ledger"
)

// judge works out, by the documented rules, what a call means for each of its messages.
func (p *process) judge(ctx context.Context, c *call) {
	if p.dead() {
		return
	}
	for i, it := range c.items {
		switch alone := len(c.items) == 1; {
		case c.panicked && alone:
			p.blame(it, true)
		case c.panicked:
			if it.grant != nil {
				it.grant.suspected = true
			}
		case i < c.finished, c.err == nil && c.results[i] == nil:
			p.succeed(it)
		case (!alone || c.late) && errors.Is(it.ctx.Err(), context.DeadlineExceeded) && !errors.Is(c.errorOf(i), idempotency.ErrPoison):
			it.failed = true // something else may have used up the time
		case c.err == nil:
			p.fail(ctx, it, c.results[i])
		case p.wrapper == each && alone, errors.Is(c.err, ledger.ErrTxEnded):
			p.fail(ctx, it, c.err)
		case p.wrapper != each && i == c.finished && (alone || i > 0):
			p.fail(ctx, it, c.err)
		default:
			// Nothing shows whose fault it was. An ordered batch charges its first
			// message, but never so as to give it up.
			it.failed = true
			if i == 0 && it.grant != nil && p.wrapper == batch && p.store != transactional && !it.grant.last() && !idempotency.Permanent(c.err) {
				it.grant.failed = counts(ctx, it, c.err)
			}
		}
	}
}

func (c *call) errorOf(i int) error {
	if c.err != nil {
		return c.err
	}
	return c.results[i]
}

func (p *process) succeed(it *item) {
	if it.succeeded = true; it.grant != nil {
		it.grant.succeeded = true
	}
	if it.id != "" {
		p.accounts[it.id].handled[it.body] = true
	}
}

// fail notes an error that is the message's own.
func (p *process) fail(ctx context.Context, it *item, err error) {
	it.poisoned = errors.Is(err, idempotency.ErrPoison)
	p.blame(it, counts(ctx, it, err))
}

func (p *process) blame(it *item, counted bool) {
	if it.failed = true; !counted || it.id == "" {
		return
	}
	if p.accounts[it.id].guilty = true; it.grant != nil {
		it.grant.failed, it.lastAttempt = true, it.grant.last()
	}
}

// counts reports whether an error uses up an attempt.
func counts(ctx context.Context, it *item, err error) bool {
	excused := errors.Is(err, idempotency.ErrTransient) || errors.Is(it.ctx.Err(), context.Canceled) ||
		errors.Is(context.Cause(ctx), idempotency.ErrLeaseLost)
	return !excused || errors.Is(err, idempotency.ErrPoison)
}
