// Package consumertest holds what every consumer program must do, as one suite.
package consumertest

import (
	"context"
	"database/sql"
	"errors"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	_ "modernc.org/sqlite" // a shared store that needs no server

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/sqlstore"
)

// RetryDelay is the delay before a redelivery that the suite expects.
const RetryDelay = 400 * time.Millisecond

// patience bounds every wait, and is ample for a loaded machine.
const patience = time.Minute

// A Broker is the suite's side of a private broker.
type Broker interface {
	// Reset removes every message.
	Reset(t *testing.T)
	// Publish sends an order. An empty id is left out.
	Publish(t *testing.T, id, body string)
	// Left counts the orders that a stopped consumer has not settled.
	Left(t *testing.T) int
	// Parked returns the bodies of the parked orders.
	Parked(t *testing.T) []string
}

// A Handler stands in for a program's own.
type Handler func(ctx context.Context, body string) error

// A Program is a consumer of messages of type M, and its broker.
type Program[M any] struct {
	Broker
	Args      []string // for main
	BrokerIDs bool     // a message with no id still has a key
	Guard     func(idempotency.Store) idempotency.Guard[M]
	Consume   func(context.Context, idempotency.Guard[M], Handler) error
}

var (
	errDeclined = errors.New("card declined")
	errStopped  = errors.New("stopped")
)

type order struct{ id, body string }

// A scenario publishes each order once the one before is finished.
type scenario struct {
	name     string
	orders   []order
	failures int     // how many runs fail before one succeeds
	trouble  error   // what the store causes on the first delivery
	results  []error // of each delivery
	handled  []string
	parked   []string
}

// Run tests the program.
func Run[M any](t *testing.T, p Program[M]) {
	one, a := []order{{"1", "a"}}, []string{"a"}
	noID := scenario{name: "no id", orders: []order{{"", "a"}}, results: []error{idempotency.ErrNoKey}, parked: a}
	if p.BrokerIDs {
		// Two failures exhaust the first only if its key survives redelivery.
		noID = scenario{name: "no id", orders: []order{{"", "a"}, {"", "a"}, {"", "a"}}, failures: 2,
			results: []error{errDeclined, errDeclined, idempotency.ErrExhausted, nil, nil}, handled: []string{"a", "a"}, parked: a}
	}
	for _, s := range []scenario{
		{name: "duplicate", orders: []order{{"1", "a"}, {"1", "a"}, {"2", "a"}}, results: []error{nil, nil, nil}, handled: []string{"a", "a"}},
		{name: "failure then success", orders: one, failures: 1, results: []error{errDeclined, nil}, handled: a},
		{name: "in flight", orders: one, trouble: idempotency.ErrInFlight, results: []error{idempotency.ErrInFlight, nil}, handled: a},
		{name: "unavailable", orders: one, trouble: idempotency.ErrUnavailable, results: []error{idempotency.ErrUnavailable, nil}, handled: a},
		{name: "lease lost", orders: one, trouble: idempotency.ErrLeaseLost, results: []error{idempotency.ErrLeaseLost, nil}, handled: a},
		{name: "id reused", orders: []order{{"1", "a"}, {"1", "b"}, {"1", "c"}},
			results: []error{nil, idempotency.ErrIDReused, idempotency.ErrIDReused}, handled: a, parked: []string{"b", "c"}},
		{name: "exhausted", orders: one, failures: 2, results: []error{errDeclined, errDeclined, idempotency.ErrExhausted}, parked: a},
		noID,
	} {
		t.Run(s.name, func(t *testing.T) { p.play(t, s) })
	}
	t.Run("SIGTERM", func(t *testing.T) { terminate(t, p.Broker, p.Args) })
}

func (p Program[M]) play(t *testing.T, s scenario) {
	p.Reset(t)
	type delivery struct {
		err error
		at  time.Time
	}
	deliveries := make(chan delivery, 100)
	store := newTroubledStore(t, s.trouble)
	guard := p.Guard(store)
	guard.Wait, guard.MaxAttempts = -1, 2
	if errors.Is(s.trouble, idempotency.ErrLeaseLost) {
		guard.Lease = 3 * time.Second // for an early renewal
	}
	guard.Observe = func(_ context.Context, e idempotency.Event) {
		store.calm.Store(true)
		deliveries <- delivery{e.Err, time.Now()}
	}

	var handled []string
	lastBegan, stopped := make(chan struct{}), make(chan struct{})
	begin := sync.OnceFunc(func() { close(lastBegan) })
	stop := Start(t, func(running context.Context) error {
		defer close(stopped)
		return p.Consume(running, guard, func(ctx context.Context, body string) error {
			switch {
			case body == "last":
				begin()
				<-running.Done()
				select {
				case <-stopped:
					t.Error("the consumer did not wait for its handler")
				case <-ctx.Done():
					t.Error("stopping cancelled the handler")
				case <-time.After(50 * time.Millisecond):
				}
				return errStopped
			case store.losing.Load():
				<-ctx.Done()
				store.losing.Store(false)
				return ctx.Err()
			case s.failures > 0:
				s.failures--
				return errDeclined
			}
			handled = append(handled, body)
			return nil
		})
	})

	var retried delivery
	for _, want := range s.results {
		if retried.err == nil {
			p.Publish(t, s.orders[0].id, s.orders[0].body)
			s.orders = s.orders[1:]
		}
		got := Receive(t, deliveries)
		if !errors.Is(got.err, want) {
			t.Fatalf("a delivery returned %v, want %v", got.err, want)
		}
		if gap := got.at.Sub(retried.at); gap < RetryDelay {
			t.Errorf("redelivered %v after %q, want a delay of %v", gap, retried.err, RetryDelay)
		}
		if retried = (delivery{}); want != nil && !idempotency.Permanent(want) {
			retried = got
		}
	}

	// One more order shows that the others are settled. It fails during the
	// shutdown, so it alone must be left.
	p.Publish(t, "last", "last")
	Receive(t, lastBegan)
	stop()
	if got := Receive(t, deliveries); !errors.Is(got.err, errStopped) {
		t.Errorf("an extra delivery returned %v", got.err)
	}
	if !slices.Equal(handled, s.handled) {
		t.Errorf("handled %q, want %q", handled, s.handled)
	}
	Eventually(t, "orders left", func() []int { return []int{p.Left(t)} }, 1)
	Eventually(t, "parked", func() []string { return p.Parked(t) }, s.parked...)
}

// A troubledStore makes the guard itself return one of its passing errors, once.
type troubledStore struct {
	*sqlstore.Store
	trouble error
	calm    atomic.Bool // the first delivery is over
	losing  atomic.Bool // renewals fail
}

func newTroubledStore(t *testing.T, trouble error) *troubledStore {
	db, err := sql.Open("sqlite", filepath.Join(t.TempDir(), "seen.db")+"?_pragma=synchronous(off)")
	Must(t, err)
	t.Cleanup(func() { db.Close() })
	db.SetMaxOpenConns(1)
	s := &troubledStore{trouble: trouble}
	s.Store, err = sqlstore.New(t.Context(), db, sqlstore.SQLite, "billing", nil)
	Must(t, err)
	return s
}

func (s *troubledStore) Claim(ctx context.Context, claims []idempotency.Claim, lease time.Duration) error {
	switch {
	case s.calm.Load():
	case errors.Is(s.trouble, idempotency.ErrUnavailable):
		return errors.New("connection refused")
	case errors.Is(s.trouble, idempotency.ErrInFlight):
		claims[0].State = idempotency.Running
		return nil
	case errors.Is(s.trouble, idempotency.ErrLeaseLost):
		s.losing.Store(true)
	}
	return s.Store.Claim(ctx, claims, lease)
}

func (s *troubledStore) Renew(ctx context.Context, claims []idempotency.Claim, lease time.Duration) error {
	if s.losing.Load() {
		claims[0].State = idempotency.Lost
		return nil
	}
	return s.Store.Renew(ctx, claims, lease)
}
