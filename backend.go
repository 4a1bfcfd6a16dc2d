package idempotency

import (
	"context"
	"math"
	"time"

	"github.com/idempotency/idempotency/internal/backoff"
	"github.com/idempotency/idempotency/internal/coarse"
)

// A backend gives the three kinds of store one shape: claim, wait, hold, finish.
// It is not an interface, as that would move every delivery to the heap.
type backend struct {
	memory *InMemoryStore // the store; beside a plain one, a private table of claims
	plain  Store
	shared *sharedStore
	local  bool // memory is the store

	grace *coarse.Timeout // bounds work that must outlive the caller's context
}

func newBackend(store Store, lease, wait time.Duration) backend {
	b := backend{grace: coarse.New(lease)}
	switch s := store.(type) {
	case *InMemoryStore: // and not a type that embeds one, whose methods must be called
		s.limits()
		b.memory, b.local = s, true
	case Claimer:
		b.shared = newSharedStore(s, lease, wait)
	default:
		b.memory, b.plain = &InMemoryStore{MaxIDs: 100_000}, s
	}
	return b
}

// reach returns how many messages claim can take at once.
func (b *backend) reach() int {
	switch {
	case b.shared != nil:
		return math.MaxInt
	case b.local:
		return claimAhead
	}
	return 1
}

// claim asks the store about those of ds that are unknown. Any that get no
// answer stay so, and the error says why.
func (b *backend) claim(ctx context.Context, ds []delivery) error {
	switch d := &ds[0]; {
	case b.shared != nil:
		return b.shared.claim(ctx, ds)
	case len(ds) > 1:
		b.memory.claimAll(ds)
	case d.state == unknown:
		if b.memory.claim(d); b.plain != nil && d.state == acquired {
			return b.askPlain(ctx, d)
		}
	}
	return nil
}

func (b *backend) askPlain(ctx context.Context, d *delivery) error {
	d.state = unknown
	defer func() {
		if d.state != acquired {
			b.memory.release(d)
		}
	}()
	seen, err := b.plain.Seen(ctx, d.id)
	switch {
	case err != nil:
		return err
	case seen:
		d.state = done
	default:
		d.state = acquired
	}
	return nil
}

// wait blocks until it is worth asking about ds[0] again, and reports whether it is.
func (b *backend) wait(ctx context.Context, ds []delivery, timer *backoff.Timer, limit time.Duration) bool {
	if b.shared != nil {
		return b.shared.wait(ctx, ds, timer, limit)
	}
	d := &ds[0]
	if d.state != running {
		return false
	}
	changed := b.memory.ids.Load().changed(d.id)
	return changed == nil || timer.Await(ctx, changed, limit)
}

// hold keeps the claims in ds until finish, and returns the handler's context.
func (b *backend) hold(ctx context.Context, ds []delivery) (context.Context, *lease) {
	if b.shared != nil {
		return b.shared.hold(ctx, ds)
	}
	return ctx, nil
}

// finish ends the claims in ds: those that ran are recorded, the rest released.
// It reports false if it had to mark any as Unrecorded.
func (b *backend) finish(ctx context.Context, ds []delivery, l *lease) bool {
	switch {
	case b.shared != nil:
		return b.shared.finish(ctx, ds, l)
	case b.plain != nil:
		return b.finishPlain(ctx, ds)
	}
	for i := range ds {
		if d := &ds[i]; d.state == acquired {
			b.memory.finish(d)
		}
	}
	return true
}

// abandon gives back the claims in ds, which were never held.
func (b *backend) abandon(ctx context.Context, ds []delivery) {
	if b.shared != nil {
		b.shared.abandon(ctx, ds)
	} else {
		b.finish(ctx, ds, nil)
	}
}

func (b *backend) finishPlain(ctx context.Context, ds []delivery) bool {
	defer func() {
		for i := range ds {
			if d := &ds[i]; d.state == acquired {
				b.memory.release(d)
			}
		}
	}()
	ok := true
	for i := range ds {
		if d := &ds[i]; d.state == acquired && d.outcome == Ran {
			if err := b.plain.Remember(b.grace.Detach(ctx), d.id); err != nil {
				d.unrecorded(err)
				ok = false
			}
		}
	}
	return ok
}
