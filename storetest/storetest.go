// Package storetest checks a store against the contracts of [idempotency.Store]
// and, if it has the methods, [idempotency.Claimer].
//
//	func TestStore(t *testing.T) {
//		storetest.Run(t, func(t *testing.T) idempotency.Store { return newEmptyStore(t) })
//	}
package storetest

import (
	"testing"

	"github.com/idempotency/idempotency"
)

// Run checks each rule in a subtest named after it. newStore is called once for
// each, and must return an empty store that keeps ids for a minute or more.
// The rules on leases wait on the real clock, about a second in all.
func Run(t *testing.T, newStore func(t *testing.T) idempotency.Store) {
	t.Helper()
	for i, r := range storeRules {
		if !t.Run(r.name, func(t *testing.T) { r.check(subject{t: t, store: newStore(t)}) }) && i == 0 {
			return // a guard would panic
		}
	}
	t.Run("claims", func(t *testing.T) {
		if _, ok := newStore(t).(idempotency.Claimer); !ok {
			t.Skip("the store is not a Claimer")
		}
		for _, r := range claimRules {
			t.Run(r.name, func(t *testing.T) { r.check(subject{t: t, store: newStore(t)}) })
		}
	})
}

type rule struct {
	name  string
	check func(subject)
}

// A subject is a store under test. Its methods report with Errorf, so that any
// goroutine may call them.
type subject struct {
	t     testing.TB
	store idempotency.Store
}

func (s subject) ok(step string, err error) {
	s.t.Helper()
	if err != nil {
		s.t.Errorf("%s: %v", step, err)
	}
}

func (s subject) remember(id string) {
	s.t.Helper()
	s.ok("Remember", s.store.Remember(s.t.Context(), id))
}

func (s subject) forget(id string) {
	s.t.Helper()
	s.ok("Forget", s.store.Forget(s.t.Context(), id))
}

func (s subject) wantSeen(id string, want bool, why string) {
	s.t.Helper()
	seen, err := s.store.Seen(s.t.Context(), id)
	if s.ok("Seen", err); err == nil && seen != want {
		s.t.Errorf("Seen(%.60q) = %v, but %s", id, seen, why)
	}
}
