package idempotency

import (
	"context"
	"slices"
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
	claims []heldClaim
	one    [1]heldClaim // room for the usual number
	caller context.Context
	cancel context.CancelCauseFunc // of the handler's context
	since  time.Time               // when the claims were asked for
	lapsed atomic.Bool

	// Guarded by the mutex of store.young.
	place int           // among the young, from 1; 0 if it is not one
	over  chan struct{} // nil until it has a goroutine
}

type heldClaim struct {
	id    string
	token int64
}

const renewalsPerLease = 3

func (s *sharedStore) hold(ctx context.Context, ds []delivery) (context.Context, *lease) {
	l := &lease{store: s, caller: ctx}
	l.claims = slices.Grow(l.one[:0], len(ds))
	for i := range ds {
		if d := &ds[i]; d.state == acquired {
			l.claims = append(l.claims, heldClaim{d.id, d.remote.token})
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
		l.start()
	default:
		s.young.add(l)
	}
	return ctx, l
}

// youngLeases share one timer, which starts their goroutines before a renewal is due.
type youngLeases struct {
	mu     sync.Mutex
	leases []*lease
	armed  time.Time // zero once the timer has fired
}

func (y *youngLeases) add(l *lease) {
	y.mu.Lock()
	defer y.mu.Unlock()
	// A timer that is long overdue was in a synctest bubble that has ended.
	if l.since.Sub(y.armed).Abs() > l.store.lease/2 {
		y.armed = l.since
		time.AfterFunc(l.store.lease/4, y.keepAll)
	}
	y.leases = append(y.leases, l)
	l.place = len(y.leases)
}

func (y *youngLeases) remove(l *lease) {
	y.mu.Lock()
	defer y.mu.Unlock()
	if last := len(y.leases) - 1; l.place > 0 {
		y.leases[l.place-1], y.leases[last].place = y.leases[last], l.place
		y.leases[last], y.leases = nil, y.leases[:last]
	}
}

func (y *youngLeases) keepAll() {
	y.mu.Lock()
	defer y.mu.Unlock()
	for _, l := range y.leases {
		l.start()
	}
	y.leases, y.armed = nil, time.Time{}
}

func (l *lease) start() {
	l.place, l.over = 0, make(chan struct{})
	go l.keep()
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
		cs := make([]Claim, len(l.claims))
		for i, c := range l.claims {
			cs[i] = Claim{ID: c.id, Token: c.token}
		}
		exchange(l.caller, &l.store.renewals, cs, false)
		for _, c := range cs {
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
	if l.over != nil {
		close(l.over)
	}
}
