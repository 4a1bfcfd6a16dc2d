package idempotency

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/idempotency/idempotency/internal/backoff"
	"github.com/idempotency/idempotency/internal/handoff"
)

// A lease keeps claims on a Claimer alive while their handler runs. Most end
// before they are given a goroutine to renew them.
type lease struct {
	store  *sharedStore
	claims []Claim
	caller context.Context
	cancel context.CancelCauseFunc // of the handler's context
	since  time.Time               // when the claims were asked for
	over   chan struct{}
	lapsed atomic.Bool
}

const renewalsPerLease = 3

func (s *sharedStore) hold(ctx context.Context, ds []delivery) (context.Context, *lease) {
	l := &lease{store: s, caller: ctx, claims: make([]Claim, 0, len(ds)), over: make(chan struct{})}
	for i := range ds {
		if d := &ds[i]; d.state == acquired {
			l.claims = append(l.claims, Claim{ID: d.id, Token: d.remote.token})
			l.since = d.remote.asked // the same for all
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
	switch age := time.Since(l.since); {
	case len(l.claims) == 0:
	case age >= s.lease:
		l.lose()
	case age > s.lease/16:
		go l.keep()
	default:
		s.young.add(l)
	}
	return ctx, l
}

// youngLeases share one timer, which starts their goroutines before a renewal is due.
type youngLeases struct {
	mu     sync.Mutex
	leases map[*lease]struct{} // nil once the timer has fired
	armed  time.Time
}

func (y *youngLeases) add(l *lease) {
	y.mu.Lock()
	defer y.mu.Unlock()
	if y.leases == nil {
		y.leases, y.armed = map[*lease]struct{}{}, time.Time{}
	}
	// A timer that is long overdue was in a synctest bubble that has ended.
	if l.since.Sub(y.armed).Abs() > l.store.lease/2 {
		y.armed = l.since
		time.AfterFunc(l.store.lease/4, y.keepAll)
	}
	y.leases[l] = struct{}{}
}

func (y *youngLeases) remove(l *lease) {
	y.mu.Lock()
	defer y.mu.Unlock()
	delete(y.leases, l)
}

func (y *youngLeases) keepAll() {
	y.mu.Lock()
	defer y.mu.Unlock()
	for l := range y.leases {
		go l.keep()
	}
	y.leases = nil
}

// keep renews the claims until the lease ends or is lost.
func (l *lease) keep() {
	length, since := l.store.lease, l.since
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
	l.store.young.remove(l)
	l.cancel(nil)
	l.lapsed.Store(true)
	close(l.over)
}
