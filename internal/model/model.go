// Package model is the Claimer contract in its plainest form, for tests of the
// guard and of storetest. It keeps records for ever.
package model

import (
	"context"
	"sync"
	"time"

	"github.com/idempotency/idempotency"
)

// A Record is what the store knows of an id.
type Record struct {
	Done         bool
	Fingerprint  string
	Token, Tally int64
	Until        time.Time
}

// A Claimer is an idempotency.Claimer in memory. The zero value is ready.
type Claimer struct {
	mu      sync.Mutex
	records map[string]Record
}

// Edit changes one record atomically.
func (s *Claimer) Edit(id string, change func(*Record)) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.records == nil {
		s.records = map[string]Record{}
	}
	r := s.records[id]
	change(&r)
	s.records[id] = r
}

// Seen implements idempotency.Store.
func (s *Claimer) Seen(_ context.Context, id string) (seen bool, _ error) {
	s.Edit(id, func(r *Record) { seen = r.Done })
	return seen, nil
}

// Remember implements idempotency.Store.
func (s *Claimer) Remember(_ context.Context, id string) error {
	s.Edit(id, func(r *Record) { *r = Record{Done: true} })
	return nil
}

// Forget implements idempotency.Store.
func (s *Claimer) Forget(_ context.Context, id string) error {
	s.Edit(id, func(r *Record) {
		if !time.Now().Before(r.Until) {
			*r = Record{}
		}
	})
	return nil
}

func (s *Claimer) each(claims []idempotency.Claim, step func(*idempotency.Claim, *Record)) error {
	for i := range claims {
		s.Edit(claims[i].ID, func(r *Record) { step(&claims[i], r) })
	}
	return nil
}

// Claim implements idempotency.Claimer.
func (s *Claimer) Claim(_ context.Context, claims []idempotency.Claim, lease time.Duration) error {
	return s.each(claims, func(c *idempotency.Claim, r *Record) {
		switch {
		case r.Done:
			c.State, c.Fingerprint = idempotency.Done, r.Fingerprint
		case r.Token != c.Token && time.Now().Before(r.Until):
			c.State = idempotency.Running
		default:
			if r.Token != c.Token {
				r.Tally += c.Add
			}
			r.Token, r.Until = c.Token, time.Now().Add(lease)
			c.State, c.Tally = idempotency.Acquired, r.Tally
		}
	})
}

// Renew implements idempotency.Claimer.
func (s *Claimer) Renew(_ context.Context, claims []idempotency.Claim, lease time.Duration) error {
	return s.each(claims, func(c *idempotency.Claim, r *Record) {
		if c.State = idempotency.Lost; r.Token == c.Token {
			c.State, r.Until = idempotency.Acquired, time.Now().Add(lease)
		}
	})
}

// Finish implements idempotency.Claimer.
func (s *Claimer) Finish(_ context.Context, claims []idempotency.Claim) error {
	return s.each(claims, func(c *idempotency.Claim, r *Record) {
		if c.State == idempotency.Done {
			*r = Record{Done: true, Fingerprint: c.Fingerprint}
		} else if r.Token == c.Token {
			*r = Record{Tally: r.Tally + c.Add}
		}
	})
}
