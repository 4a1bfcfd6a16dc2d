package remote

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/idempotency/idempotency/internal/backoff"
)

const renewalsPerLease = 3

// A lease renews a delivery's claims together. Most are over before the first
// renewal is due, and never have a goroutine.
type lease struct {
	store  *Store
	caller context.Context
	over   context.Context // ends when the lease is lost, or has no claims
	end    context.CancelFunc
	timer  *time.Timer

	mu     sync.Mutex
	claims map[*claim]term
	cancel context.CancelCauseFunc // of the handler's context
}

type term struct {
	asked  time.Time // the claim's lease cannot have begun before this
	ending bool      // or lost already, so it is no news if the store says that it is gone
}

// hold keeps c alive from now on.
func (d *delivery) hold(ctx context.Context, c *claim, asked time.Time) {
	if d.lease == nil || d.lease.caller != ctx || !d.lease.add(c, asked) {
		l := &lease{store: d.Store, caller: ctx, claims: map[*claim]term{c: {asked: asked}}}
		l.over, l.end = context.WithCancel(context.WithoutCancel(ctx))
		l.timer = time.AfterFunc(d.Lease/renewalsPerLease-time.Since(asked), l.keep)
		d.lease = l
	}
	c.lease = d.lease
}

func (l *lease) add(c *claim, asked time.Time) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.over.Err() == nil {
		l.claims[c] = term{asked: asked}
	}
	return l.over.Err() == nil
}

// protect reports whether c is still held, and calls cancel when it may not be.
func (l *lease) protect(c *claim, cancel context.CancelCauseFunc) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	held := l.over.Err() == nil && !l.claims[c].ending && time.Since(l.claims[c].asked) < l.store.Lease
	if held {
		l.cancel = cancel
	}
	return held
}

// ending and remove do nothing if l is nil.
func (l *lease) ending(c *claim) {
	if l != nil {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.claims[c] = term{l.claims[c].asked, true}
	}
}

func (l *lease) remove(c *claim) {
	if l != nil {
		l.mu.Lock()
		defer l.mu.Unlock()
		if delete(l.claims, c); len(l.claims) == 0 {
			l.timer.Stop()
			l.end()
		}
	}
}

// lose does nothing unless a handler relies on the claims, as a transaction does not.
// One whose answer took a lease may be fresh in the store, and a renewal will tell.
func (l *lease) lose() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.over.Err() == nil && l.cancel != nil {
		l.cancel(l.store.ErrLeaseLost)
		l.end()
	}
}

// age returns how much of its lease the oldest claim has used.
func (l *lease) age() (age time.Duration) {
	l.mu.Lock()
	defer l.mu.Unlock()
	now := time.Now()
	for _, t := range l.claims {
		age = max(age, now.Sub(t.asked))
	}
	return age
}

// keep renews the claims until the lease is over. After a cancellation the handler
// is draining, and keeps them. After a deadline it is hung, and gets one more lease.
func (l *lease) keep() {
	length := l.store.Lease
	for extra := renewalsPerLease; l.over.Err() == nil; {
		if errors.Is(l.caller.Err(), context.DeadlineExceeded) {
			if extra--; extra < 0 {
				l.lose()
				l.end()
				return
			}
		}
		lapse := time.AfterFunc(length-l.age(), l.lose) // a timer, as a renewal can hang for longer than the lease
		for patience := (backoff.Timer{Limit: length}); !l.renew(l.over); {
			if !patience.Sleep(l.over) {
				break
			}
		}
		lapse.Stop()
		select {
		case <-l.over.Done():
		case <-time.After(length/renewalsPerLease - l.age()):
		}
	}
}

// renew asks once, and reports whether every claim got an answer.
func (l *lease) renew(ctx context.Context) bool {
	var claims []*claim
	var requests []Request
	l.mu.Lock()
	for c := range l.claims {
		claims, requests = append(claims, c), append(requests, Request{ID: c.id, Token: c.token})
	}
	l.mu.Unlock()
	asked, all := time.Now(), true
	sendAll(requests, func(requests []Request) error {
		_, err := l.store.renewals.Do(ctx, &l.store.renew, requests)
		return err
	})
	l.mu.Lock()
	defer l.mu.Unlock()
	for i, r := range requests {
		switch t, held := l.claims[claims[i]]; {
		case !held:
		case r.Err != nil || r.State != Acquired && r.State != Lost:
			all = false
		default:
			if r.State == Lost && !t.ending && l.cancel != nil {
				l.cancel(l.store.ErrLeaseLost) // and keep the others, as the handler may take its time
			}
			l.claims[claims[i]] = term{asked, t.ending || r.State == Lost}
		}
	}
	return all
}
