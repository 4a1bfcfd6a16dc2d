package storetest

import (
	"errors"
	"fmt"
	"math"
	"sync"
	"sync/atomic"
	"time"

	"github.com/idempotency/idempotency"
)

// A rule asserts that a long lease is running or that a brief one has ended, so
// a slow machine cannot fail it.
const (
	long  = time.Hour
	brief = 50 * time.Millisecond
)

func outlastBrief() { time.Sleep(2 * brief) }

// These differ only in bits that a float would lose.
const alice, bob, carol = math.MaxInt64, math.MaxInt64 - 1, math.MaxInt64 - 2

const (
	acquired = idempotency.Acquired
	running  = idempotency.Running
	done     = idempotency.Done
	lost     = idempotency.Lost
)

var stateNames = map[idempotency.ClaimState]string{0: "no answer", acquired: "Acquired", running: "Running", done: "Done", lost: "Lost"}

func (s subject) claimer() idempotency.Claimer { return s.store.(idempotency.Claimer) }

// claim asks for the id "a", adding 1 to its tally.
func (s subject) claim(token int64, lease time.Duration) idempotency.Claim {
	s.t.Helper()
	cs := []idempotency.Claim{{ID: "a", Token: token, Add: 1}}
	s.ok("Claim", errors.Join(s.claimer().Claim(s.t.Context(), cs, lease), cs[0].Err))
	return cs[0]
}

func (s subject) renew(token int64, lease time.Duration) idempotency.Claim {
	s.t.Helper()
	cs := []idempotency.Claim{{ID: "a", Token: token}}
	s.ok("Renew", errors.Join(s.claimer().Renew(s.t.Context(), cs, lease), cs[0].Err))
	return cs[0]
}

func (s subject) finish(cs ...idempotency.Claim) {
	s.t.Helper()
	s.ok("Finish", s.claimer().Finish(s.t.Context(), cs))
	for _, c := range cs {
		s.ok("Finish", c.Err)
	}
}

func (s subject) release(token, add int64) {
	s.t.Helper()
	s.finish(idempotency.Claim{ID: "a", Token: token, Add: add})
}

func (s subject) record(token int64, fingerprint string) {
	s.t.Helper()
	s.finish(idempotency.Claim{ID: "a", Token: token, State: done, Fingerprint: fingerprint})
}

func (s subject) want(c idempotency.Claim, state idempotency.ClaimState, why string) {
	s.t.Helper()
	if c.State != state {
		s.t.Errorf("%q: got %s, want %s: %s", c.ID, stateNames[c.State], stateNames[state], why)
	}
}

func (s subject) wantTally(c idempotency.Claim, tally int64, why string) {
	s.t.Helper()
	if s.want(c, acquired, why); c.Tally != tally {
		s.t.Errorf("%q: the tally is %d, want %d: %s", c.ID, c.Tally, tally, why)
	}
}

// race has many tokens claim at once, and returns how many acquired.
func (s subject) race() int32 {
	var winners atomic.Int32
	var wg sync.WaitGroup
	for token := range int64(16) {
		wg.Go(func() {
			if s.claim(token+1, long).State == acquired {
				winners.Add(1)
			}
		})
	}
	wg.Wait()
	return winners.Load()
}

var claimRules = []rule{
	{"a claim holds others off", func(s subject) {
		s.wantTally(s.claim(alice, long), 1, "the id is new")
		s.want(s.claim(bob, long), running, "another token holds the id")
		s.wantSeen("a", false, "it is only claimed")
		s.forget("a")
		s.want(s.claim(bob, long), running, "Forget must leave a running claim alone")
	}},
	{"a claim sent twice counts once", func(s subject) {
		s.claim(alice, brief)
		s.wantTally(s.claim(alice, long), 1, "the token owns the id already")
		outlastBrief()
		s.want(s.claim(bob, long), running, "the second claim started the lease afresh")
	}},
	{"a lapsed lease is taken over", func(s subject) {
		s.claim(alice, brief)
		outlastBrief()
		s.wantTally(s.claim(bob, long), 2, "the lease has ended, and the tally outlives it")
		s.want(s.renew(alice, brief), lost, "only the owner renews")
		s.release(alice, 5)
		outlastBrief()
		s.want(s.claim(carol, long), running, "a former owner must not end the new claim")
		s.wantTally(s.claim(bob, long), 2, "a former owner must not change the tally")
	}},
	{"the owner renews", func(s subject) {
		s.want(s.renew(alice, long), lost, "there is no claim")
		s.want(s.claim(bob, brief), acquired, "a renewal must not make a claim")
		s.want(s.renew(bob, long), acquired, "the token owns the id")
		s.want(s.renew(bob, long), acquired, "a renewal may be sent twice")
		outlastBrief()
		s.want(s.claim(alice, long), running, "the lease was renewed")
	}},
	{"a release frees the id and keeps the tally", func(s subject) {
		s.claim(alice, long)
		s.release(alice, 1000)
		s.release(alice, 1000)
		s.want(s.renew(alice, long), lost, "the claim was released")
		s.wantSeen("a", false, "it was released")
		s.wantTally(s.claim(bob, long), 1002, "two claims and one release, sent twice, have added")
		s.release(bob, -1002)
		s.wantTally(s.claim(carol, long), 1, "the tally was taken back")
		s.release(carol, 0)
		s.forget("a")
		s.wantTally(s.claim(alice, long), 1, "Forget removes the tally")
	}},
	{"done stays done", func(s subject) {
		fingerprint := lookalikes()[len(lookalikes())-1] // binary, and of the greatest length
		s.claim(alice, brief)
		s.record(alice, fingerprint)
		s.record(alice, fingerprint)
		s.release(alice, 0)
		s.want(s.renew(alice, brief), lost, "the claim has ended")
		outlastBrief()
		s.wantSeen("a", true, "it is done")
		for _, token := range []int64{alice, bob} {
			c := s.claim(token, long)
			if s.want(c, done, "it is done"); c.Fingerprint != fingerprint {
				s.t.Errorf("the fingerprint is %q, want %q", c.Fingerprint, fingerprint)
			}
		}
		s.forget("a")
		s.wantTally(s.claim(bob, long), 1, "the id was forgotten")
	}},
	{"success is always recorded", func(s subject) {
		s.record(alice, "")
		s.wantSeen("a", true, "a success counts even if its claim is gone")
		s.forget("a")
		s.claim(bob, long)
		s.record(alice, "")
		s.release(bob, 0)
		s.want(s.claim(carol, long), done, "a success counts even if another holds the claim")
	}},
	{"one of many takes a new id", func(s subject) {
		if n := s.race(); n != 1 {
			s.t.Errorf("%d concurrent claims were acquired, want 1", n)
		}
	}},
	{"one of many takes a lapsed lease", func(s subject) {
		s.claim(alice, brief)
		outlastBrief()
		if n := s.race(); n != 1 {
			s.t.Errorf("%d concurrent claims were acquired, want 1", n)
		}
	}},
	{"each claim in a call gets its own answer", func(s subject) {
		claims := func(firstToken int64) []idempotency.Claim {
			cs := make([]idempotency.Claim, 500)
			for i := range cs {
				cs[i] = idempotency.Claim{ID: fmt.Sprint(len(cs) - i), Token: firstToken + int64(i), Add: int64(i)}
			}
			return cs
		}
		first := claims(1)
		s.ok("Claim", s.claimer().Claim(s.t.Context(), first[100:], long))
		endings := claims(1)[200:]
		for i := range endings[100:] {
			endings[100+i].State = done
		}
		s.finish(endings...)

		renewals, second := claims(1), claims(1000)
		s.ok("Renew", s.claimer().Renew(s.t.Context(), renewals, long))
		s.ok("Claim", s.claimer().Claim(s.t.Context(), second, long))
		for i := 0; i < len(second) && !s.t.Failed(); i++ {
			s.ok("a claim", errors.Join(renewals[i].Err, second[i].Err))
			renewed := lost
			switch i / 100 {
			case 0:
				s.wantTally(second[i], int64(i), "the id is new")
			case 1:
				s.want(second[i], running, "another token holds the id")
				renewed = acquired
			case 2:
				s.wantTally(second[i], 3*int64(i), "the id was released")
			default:
				s.want(second[i], done, "the id is done")
			}
			s.want(renewals[i], renewed, "only a claim that is held is renewed")
		}
	}},
}
