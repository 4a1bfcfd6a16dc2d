// Package remote is the ledger of a store that processes share. It adds to the
// store's three calls all that they have in common: leases, retries, shared round
// trips, and counting the crashes.
package remote

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/idempotency/idempotency/internal/group"
	"github.com/idempotency/idempotency/internal/ledger"
)

// A Request is idempotency.Claim, which this package cannot import.
type Request struct {
	ID, Fingerprint   string
	Token, Add, Tally int64
	State             State
	Err               error
}

// A State is idempotency.ClaimState.
type State uint8

// The states.
const (
	Acquired State = iota + 1
	Running
	Done
	Lost
)

// A Call is a method of idempotency.Claimer.
type Call = func(context.Context, []Request) error

// Config describes a store and the guard that uses it.
type Config struct {
	Claim, Renew, Finish Call
	Room                 Room
	Transactor           Transactor // nil unless handlers run in the store's transactions

	Lease, Wait  time.Duration
	Limited      bool  // failures are limited, so counting one too many does harm
	ErrLeaseLost error // the cause of a handler's cancellation
}

// Room returns how many calls a store's client can make at once without queueing
// them or opening connections that it will not keep. A store embeds one.
type Room func() int

func (r Room) room() Room { return r }

// UsualRoom is that of a client that does not say.
const UsualRoom = 16

// RoomOf returns the Room that store embeds, or the usual one.
func RoomOf(store any) Room {
	if s, ok := store.(interface{ room() Room }); ok {
		return s.room()
	}
	return func() int { return UsualRoom }
}

// A Store is what the deliveries of one wrapped handler share.
type Store struct {
	Config
	claim, renew, finish group.Method[Request]
	calls, renewals      group.Sender[Request] // apart, so that a flood of claims cannot hold up a renewal
}

// New returns a Store.
func New(c Config) *Store {
	s := &Store{Config: c}
	s.claim.Send, s.renew.Send, s.finish.Send = distinct(c.Claim, true), distinct(c.Renew, false), distinct(c.Finish, false)
	// A dead connection is given up with time to spare before the lease ends.
	overdue := max(c.Lease/16, 100*time.Millisecond)
	s.calls.Room, s.calls.Overdue, s.renewals.Room, s.renewals.Overdue = c.Room, overdue, c.Room, overdue
	return s
}

// Ledger returns a ledger for one delivery at a time.
func (s *Store) Ledger() ledger.Ledger { return &delivery{Store: s} }

var errSameCall = errors.New("another request about the id went first")

// distinct sends only the first request about each id. A later claim can share
// its answer; any other request has to be made again.
func distinct(send Call, claims bool) Call {
	return func(ctx context.Context, all []Request) error {
		place := make(map[string]int, len(all))
		for i := range all {
			if _, ok := place[all[i].ID]; !ok {
				place[all[i].ID] = len(place)
			}
		}
		if len(place) == len(all) {
			return send(ctx, all)
		}
		firsts := make([]Request, len(place))
		for _, r := range slices.Backward(all) {
			firsts[place[r.ID]] = r
		}
		if err := send(ctx, firsts); err != nil {
			return err
		}
		for i := range all {
			switch r, first := &all[i], firsts[place[all[i].ID]]; {
			case r.Token == first.Token:
				*r = first
			case !claims:
				r.Err = errSameCall
			case first.State == Acquired:
				r.State, r.Err = Running, first.Err
			default:
				r.State, r.Fingerprint, r.Err = first.State, first.Fingerprint, first.Err
			}
		}
		return nil
	}
}

// sendAll overwrites each request with its answer or its error.
func sendAll(requests []Request, send func([]Request) error) {
	var err error
	for chunk := range slices.Chunk(requests, group.MaxItems) {
		for i := range chunk {
			chunk[i].Err = err
		}
		if err != nil {
			continue
		}
		if err = send(chunk); err != nil {
			for i := range chunk {
				chunk[i].Err = err
			}
		}
	}
}
