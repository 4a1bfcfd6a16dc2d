package idempotency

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
	"github.com/idempotency/idempotency/internal/handoff"
)

// A sharedStore drives a Claimer: it groups calls and retries them.
type sharedStore struct {
	lease    time.Duration
	patience time.Duration // for recording a success
	handsOff bool          // the handler is sqlstore.WrapTx

	young youngLeases

	// Separate, so that a flood of claims cannot hold up a renewal.
	claims, renewals, finishes group.Lane[Claim]
}

func newSharedStore(store Claimer, lease, wait time.Duration) *sharedStore {
	// A lost reply should leave time to ask again within the lease.
	timeout := max(lease/4, 500*time.Millisecond)
	claim := func(ctx context.Context, cs []Claim) error { return store.Claim(ctx, cs, lease) }
	renew := func(ctx context.Context, cs []Claim) error { return store.Renew(ctx, cs, lease) }
	_, handsOff := store.(handoff.Reader)
	sparer, _ := store.(handoff.Sparer)
	spare := handoff.SpareOf(sparer)
	return &sharedStore{
		handsOff: handsOff,
		lease:    lease,
		patience: max(wait, lease),
		claims:   group.Lane[Claim]{Send: distinct(claim, true), Timeout: timeout, Spare: spare},
		renewals: group.Lane[Claim]{Send: distinct(renew, false), Timeout: timeout},
		finishes: group.Lane[Claim]{Send: distinct(store.Finish, false), Timeout: timeout, Spare: spare},
	}
}

var (
	errNoAnswer = errors.New("the store left a claim unanswered")
	errSameTrip = errors.New("another request about the id went first")
)

// distinct sends only the first request about each id. A later claim can share
// its answer; any other request has to be made again.
func distinct(send func(context.Context, []Claim) error, claims bool) func(context.Context, []Claim) error {
	return func(ctx context.Context, all []Claim) error {
		if len(all) == 1 {
			return send(ctx, all)
		}
		place := make(map[string]int, len(all))
		for i := range all {
			if _, ok := place[all[i].ID]; !ok {
				place[all[i].ID] = len(place)
			}
		}
		if len(place) == len(all) {
			return send(ctx, all)
		}
		firsts := make([]Claim, len(place))
		for _, c := range slices.Backward(all) {
			firsts[place[c.ID]] = c
		}
		if err := send(ctx, firsts); err != nil {
			return err
		}
		for i := range all {
			switch c, first := &all[i], firsts[place[all[i].ID]]; {
			case c.Token == first.Token:
				*c = first
			case !claims:
				c.Err = errSameTrip
			case first.State == Acquired:
				c.State, c.Err = Running, first.Err
			default:
				c.State, c.Fingerprint, c.Err = first.State, first.Fingerprint, first.Err
			}
		}
		return nil
	}
}

// exchange sends cs down a lane and overwrites each with its answer or its error.
// mayLeave and pending are those of Lane.Do.
func exchange(ctx context.Context, lane *group.Lane[Claim], cs []Claim, mayLeave bool) (pending <-chan struct{}) {
	for len(cs) > 0 {
		n := min(len(cs), group.MaxItems)
		if pending, err := lane.Do(ctx, cs[:n], mayLeave); err != nil {
			fail(cs, err)
			return pending
		}
		cs = cs[n:]
	}
	return nil
}

func fail(cs []Claim, err error) {
	for i := range cs {
		cs[i].Err = err
	}
}

// A remoteClaim is a claim that a delivery has, or may have, on a Claimer.
type remoteClaim struct {
	token   int64
	deposit int64     // charged in advance, and given back unless the process dies
	asked   time.Time // the lease cannot have begun before this

	// A request got no answer, so the claim may exist. The token is then kept:
	// asking again finds the claim, and giving up releases it.
	unsure  bool
	added   int64           // by that request, if it arrives
	pending <-chan struct{} // that request, if the caller did not wait for it
}

func (s *sharedStore) claim(ctx context.Context, ds []delivery) (err error) {
	if err := ctx.Err(); err != nil {
		return err
	}
	deposit := int64(suspicion)
	if s.handsOff {
		deposit = 0 // until it has a connection: waiting for one is no attempt
	} else if len(ds) == 1 {
		deposit = attempt
	}
	asked := time.Now()
	cs, remotes := make([]Claim, 0, len(ds)), make([]remoteClaim, len(ds))
	for i := range ds {
		if d := &ds[i]; d.state == unknown {
			if d.remote == nil || !d.remote.unsure {
				remotes[i] = remoteClaim{token: 1 + rand.Int64N(math.MaxInt64), deposit: deposit}
				d.remote = &remotes[i]
			}
			d.remote.asked = asked
			cs = append(cs, Claim{ID: d.id, Token: d.remote.token, Add: d.remote.deposit})
		}
	}
	pending := exchange(ctx, &s.claims, cs, true)
	for i := range ds {
		d := &ds[i]
		if d.state != unknown {
			continue
		}
		c := &cs[0]
		switch cs = cs[1:]; {
		case c.Err == nil && c.State == Acquired:
			d.state, d.tally = acquired, max(c.Tally-d.remote.deposit, 0)
		case c.Err == nil && c.State == Running:
			d.state = running
		case c.Err == nil && c.State == Done:
			d.state, d.remote = doneWith(c.Fingerprint, d.fingerprint), nil
		default:
			d.remote.unsure, d.remote.added, d.remote.pending = true, d.remote.deposit, pending
			err = cmp.Or(err, c.Err, errNoAnswer)
		}
	}
	return err
}

func (s *sharedStore) wait(ctx context.Context, ds []delivery, timer *backoff.Timer, limit time.Duration) bool {
	if timer.Sleep(ctx, limit) {
		return true
	}
	s.abandon(ctx, ds)
	return false
}

// endings returns the requests that end the claims in ds, which then has none.
// strays are the releases for any that may be made afresh by a late request.
func endings(ds []delivery) (cs, strays []Claim) {
	cs = make([]Claim, 0, len(ds))
	for i := range ds {
		d := &ds[i]
		if d.remote != nil && (d.state == acquired || d.remote.unsure) {
			c := Claim{ID: d.id, Token: d.remote.token, Add: d.charge - d.remote.deposit}
			if d.outcome == Ran {
				c.State, c.Fingerprint = Done, d.fingerprint
			} else if d.remote.unsure {
				strays = append(strays, Claim{ID: c.ID, Token: c.Token, Add: -d.remote.added})
			}
			cs = append(cs, c)
		}
		d.remote = nil
	}
	return cs, strays
}

// chase releases claims whose request may still be on its way. Left to lapse, one
// would count as a crash of a handler that never ran. If its first release is among
// those that failed, the claim is likely to be the one that was used, and ends as that.
func (s *sharedStore) chase(ctx context.Context, strays, failed []Claim) {
	if len(strays) == 0 {
		return
	}
	owed := make(map[int64]int64, len(failed))
	for _, c := range failed {
		owed[c.Token] = c.Add
	}
	for i, c := range strays {
		if add, ok := owed[c.Token]; ok {
			strays[i].Add = add
		}
	}
	for _, after := range [...]time.Duration{s.lease / 4, s.lease} {
		time.AfterFunc(after, func() { exchange(ctx, &s.finishes, slices.Clone(strays), false) })
	}
}

// finish is backend.finish. A release that fails is not reported: the lease ends it.
func (s *sharedStore) finish(ctx context.Context, ds []delivery, l *lease) bool {
	defer l.end()
	lane := &s.finishes
	if l.lost() {
		// The new owner may have the record locked, which must not stall others.
		lane = &group.Lane[Claim]{Send: lane.Send, Timeout: lane.Timeout}
	}
	cs, strays := endings(ds)
	failed := s.send(ctx, lane, cs, s.patience)
	s.chase(ctx, strays, failed)
	ok := true
	for i := 0; i < len(ds) && len(failed) > 0; i++ {
		if d := &ds[i]; d.state == acquired && d.id == failed[0].ID {
			if d.outcome == Ran {
				d.unrecorded(failed[0].Err)
				ok = false
			}
			failed = failed[1:]
		}
	}
	return ok
}

// abandon releases claims that will not be used. It lets the caller go after a
// moment, since the store may be down or the process stopping.
func (s *sharedStore) abandon(ctx context.Context, ds []delivery) {
	var pending <-chan struct{}
	for i := range ds {
		if r := ds[i].remote; r != nil {
			pending = cmp.Or(pending, r.pending)
		}
	}
	cs, strays := endings(ds)
	if len(cs) == 0 {
		return
	}
	sent := make(chan struct{})
	go func(pending <-chan struct{}) {
		defer close(sent)
		if pending != nil {
			<-pending
		}
		s.chase(ctx, strays, s.send(ctx, &s.finishes, cs, s.lease))
	}(pending)
	select {
	case <-sent:
	case <-time.After(100 * time.Millisecond):
	}
}

// send retries cs until limit, or for a lease at most if ctx has ended, and
// returns those that still fail.
func (s *sharedStore) send(ctx context.Context, lane *group.Lane[Claim], cs []Claim, limit time.Duration) []Claim {
	var timer backoff.Timer
	for {
		exchange(ctx, lane, cs, false)
		cs = slices.DeleteFunc(cs, func(c Claim) bool { return c.Err == nil })
		if ctx.Err() != nil {
			limit = min(limit, s.lease)
		}
		if len(cs) == 0 || !timer.Sleep(context.WithoutCancel(ctx), limit) {
			return cs
		}
		fail(cs, nil)
	}
}
