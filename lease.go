package idempotency

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/idempotency/idempotency/internal/backoff"
	"github.com/idempotency/idempotency/internal/handoff"
)

// A lease keeps claims on a Claimer alive while their handler runs. It has a
// goroutine only once the handler has run for a quarter of it.
type lease struct {
	store  *sharedStore
	claims []Claim
	caller context.Context
	cancel context.CancelCauseFunc // of the handler's context
	unplan func() bool             // stops that goroutine from starting
	over   chan struct{}
	lapsed atomic.Bool
}

const renewalsPerLease = 3

func (s *sharedStore) hold(ctx context.Context, ds []delivery) (context.Context, *lease) {
	l := &lease{store: s, caller: ctx, claims: make([]Claim, 0, len(ds)), over: make(chan struct{})}
	var since time.Time
	for i := range ds {
		if d := &ds[i]; d.state == acquired {
			l.claims = append(l.claims, Claim{ID: d.id, Token: d.remote.token})
			since = d.remote.asked // the same for all
		}
	}
	if s.handsOff {
		var c handoff.Claim
		if d := &ds[0]; d.state == acquired {
			remote, tally := d.remote, d.tally
			c = handoff.Claim{ID: d.id, Fingerprint: d.fingerprint, Token: remote.token, Lease: s.lease, Deposit: func() int64 {
				remote.deposit = attempt
				return tally + attempt
			}}
		}
		ctx = handoff.With(ctx, c)
	}
	ctx, l.cancel = context.WithCancelCause(ctx)
	switch age := time.Since(since); {
	case len(l.claims) == 0:
	case age >= s.lease:
		l.lose()
	case age > s.lease/16:
		go l.keep(since)
	default:
		l.unplan = context.AfterFunc(s.early.Detach(ctx), func() { l.keep(since) })
	}
	return ctx, l
}

// keep renews the claims, which were last asked for at since.
func (l *lease) keep(since time.Time) {
	length := l.store.lease
	// A timer, as a renewal can hang for longer than the lease.
	lapse := time.AfterFunc(length-time.Since(since), l.lose)
	defer lapse.Stop()
	// A handler that ignores the end of its context gets one more lease of renewals.
	for grace, ok := renewalsPerLease, true; ok; lapse.Reset(length - time.Since(since)) {
		select {
		case <-l.over:
			return
		case <-time.After(length/renewalsPerLease - time.Since(since)):
		}
		if l.caller.Err() != nil {
			grace--
		}
		if ok = grace >= 0; ok {
			since, ok = l.renew()
		}
	}
	l.lose()
}

// renew tries until it has an answer, and returns when it asked the last time.
func (l *lease) renew() (asked time.Time, ok bool) {
	var timer backoff.Timer
	for !l.lost() {
		asked, ok = time.Now(), true
		for i, c := range l.claims {
			l.claims[i] = Claim{ID: c.ID, Token: c.Token}
		}
		exchange(l.caller, &l.store.renewals, l.claims, false)
		for _, c := range l.claims {
			if c.Err == nil && c.State == Lost {
				return asked, false
			}
			ok = ok && c.Err == nil && c.State == Acquired
		}
		if ok || !timer.Sleep(context.WithoutCancel(l.caller), l.store.lease) {
			break
		}
	}
	return asked, ok
}

func (l *lease) lose() {
	l.lapsed.Store(true)
	l.cancel(ErrLeaseLost)
}

// lost reports whether another may hold the claims. A nil lease is never lost.
func (l *lease) lost() bool { return l != nil && l.lapsed.Load() }

func (l *lease) end() {
	if l.unplan != nil {
		l.unplan()
	}
	l.cancel(nil)
	l.lapsed.Store(true)
	close(l.over)
}
