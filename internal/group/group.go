// Package group makes calls to a store for many concurrent callers. A request is
// sent at once while the client has room, and the overflow shares calls. One that
// is overdue is sent again by itself, and the first answer counts.
package group

import (
	"context"
	"fmt"
	"runtime"
	"slices"
	"sync"
	"time"

	"github.com/idempotency/idempotency/internal/detach"
)

// MaxItems keeps a call short, and within every database's limit on parameters.
const MaxItems = 500

const (
	// A call costs about this much processor time, whatever it carries. A store that
	// answers as quickly is kept busy by one call at a time, and more would only
	// split the groups. So each such span of its latency allows one more.
	callCost = 200 * time.Microsecond

	// A call that takes this much longer than the quickest may be stuck, and is no
	// reason to hold others back.
	stuck = 20 * time.Millisecond

	// An answer that is about to come is worth more than a prompt return.
	leaveGrace = 50 * time.Millisecond
)

// A Sender has goroutines only while it has calls on their way. The store is never
// called on a caller's goroutine, as some clients ignore their context.
type Sender[T any] struct {
	// Room returns how many calls the client can make at once.
	Room func() int

	// Overdue is when a request is sent again. It grows up to eightfold while the
	// store is slow. A call is given up after six times as long.
	Overdue time.Duration

	mu      sync.Mutex
	queue   []*call[T] // oldest first
	running int        // calls, not counting those of single callers
	singles chan struct{}
	fastest time.Duration // since measured
	slowest time.Duration // lately, with the time in the queue
	since   time.Time
}

// A Method is one kind of call. Only requests to the same method share one.
type Method[T any] struct {
	// Send makes a call, and writes the answers into items.
	Send func(ctx context.Context, items []T) error

	// Guarded by the sender's mutex.
	open    *call[T] // takes more requests
	running int      // calls that are not stuck
}

type call[T any] struct {
	method   *Method[T]
	values   context.Context // of the first caller
	made     time.Time
	requests []*request[T]
	size     int

	items []T
	err   error
	done  chan struct{}
}

type request[T any] struct {
	items  []T // nil once the caller has left
	offset int // in the call's items
}

// Do sends up to MaxItems items, and overwrites them with their answers. It returns
// soon after ctx ends. Unless settled, a request may still be on its way.
func (s *Sender[T]) Do(ctx context.Context, m *Method[T], items []T) (settled bool, err error) {
	r := &request[T]{items: items}
	c, overdue := s.enqueue(ctx, m, r)
	timer := time.NewTimer(overdue)
	defer timer.Stop()
	var second <-chan error
	var copies []T
	for first, left := c.done, ctx.Done(); first != nil || second != nil; {
		select {
		case <-first:
			if first, err = nil, c.err; err == nil {
				copy(items, c.items[r.offset:])
				return copies == nil, nil
			}
		case err = <-second:
			if second = nil; err == nil {
				s.leave(r)
				copy(items, copies)
				return false, nil
			}
		case <-left:
			left = nil
			timer.Reset(leaveGrace)
		case <-timer.C:
			if copies != nil || ctx.Err() != nil {
				s.leave(r)
				return false, noAnswer(ctx)
			}
			again, cancel := context.WithCancel(context.WithValue(ctx, resentKey{}, true))
			defer cancel()
			copies = slices.Clone(items)
			second = detach.Go(func() error { return s.Single(again, m, copies) })
			timer.Reset(s.timeout(overdue))
		}
	}
	return false, err
}

func noAnswer(ctx context.Context) error {
	if ctx.Err() != nil {
		return fmt.Errorf("the store did not answer: %w", ctx.Err())
	}
	return fmt.Errorf("the store did not answer: %w", context.DeadlineExceeded)
}

type resentKey struct{}

// Resent reports whether a call repeats one that is overdue. The connections that
// have lain idle may then be dead too.
func Resent(ctx context.Context) bool { return ctx.Value(resentKey{}) != nil }

// Single is Do for items that may be stuck, and must hold up nobody else's.
func (s *Sender[T]) Single(ctx context.Context, m *Method[T], items []T) error {
	s.mu.Lock()
	if s.singles == nil {
		s.singles = make(chan struct{}, s.Room())
	}
	s.mu.Unlock()
	ctx, cancel := context.WithTimeout(ctx, s.Timeout())
	defer cancel()
	select {
	case s.singles <- struct{}{}:
		defer func() { <-s.singles }()
	case <-ctx.Done():
		return noAnswer(ctx)
	}
	copies := slices.Clone(items)
	err := send(ctx, m, copies)
	if err == nil {
		copy(items, copies)
	}
	return err
}

// send returns when ctx ends, even if the client does not.
func send[T any](ctx context.Context, m *Method[T], items []T) error {
	select {
	case err := <-detach.Go(func() error { return m.Send(ctx, items) }):
		return err
	case <-ctx.Done():
		return noAnswer(ctx)
	}
}

// Timeout returns how long a call that starts now may take.
func (s *Sender[T]) Timeout() time.Duration {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.timeout(s.overdue())
}

func (s *Sender[T]) overdue() time.Duration { return min(max(2*s.slowest, s.Overdue), 8*s.Overdue) }

func (s *Sender[T]) timeout(overdue time.Duration) time.Duration {
	return 6 * min(overdue, 4*s.Overdue)
}

func (s *Sender[T]) enqueue(ctx context.Context, m *Method[T], r *request[T]) (_ *call[T], overdue time.Duration) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if m.open == nil || m.open.size+len(r.items) > MaxItems {
		m.open = &call[T]{method: m, values: ctx, made: time.Now(), done: make(chan struct{})}
		s.queue = append(s.queue, m.open)
		s.dispatch()
	}
	m.open.requests, m.open.size = append(m.open.requests, r), m.open.size+len(r.items)
	return m.open, s.overdue()
}

func (s *Sender[T]) leave(r *request[T]) {
	s.mu.Lock()
	defer s.mu.Unlock()
	r.items = nil
}

// dispatch starts the queued calls that there is room for.
func (s *Sender[T]) dispatch() {
	s.queue = slices.DeleteFunc(s.queue, func(c *call[T]) bool {
		if c.method.running > int(s.fastest/callCost) || s.running > 0 && s.running >= s.Room() {
			return false
		}
		c.method.running++
		s.running++
		go s.run(c)
		return true
	})
}

func (s *Sender[T]) run(c *call[T]) {
	s.gather(c)
	ctx, cancel := context.WithTimeout(context.WithoutCancel(c.values), s.timeout(s.overdue()))
	defer cancel()
	makeWay := sync.OnceFunc(func() { c.method.running-- })
	defer time.AfterFunc(2*s.fastest+stuck, func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		makeWay()
		s.dispatch()
	}).Stop()
	s.mu.Unlock()

	start := time.Now()
	if len(c.items) > 0 {
		c.err = send(ctx, c.method, c.items)
	}

	s.mu.Lock()
	defer s.mu.Unlock()
	if c.err == nil && len(c.items) > 0 && (time.Since(start) < s.fastest || time.Since(s.since) > time.Minute) {
		s.fastest, s.since = time.Since(start), start
	}
	s.slowest = max(time.Since(c.made), s.slowest-s.slowest/8)
	s.running--
	makeWay()
	s.dispatch()
	close(c.done)
}

// gather closes a call to more requests, and returns with the mutex held. It first
// yields while they keep coming: the end of a call wakes all its callers at once,
// and the first to come back should not leave without the rest.
func (s *Sender[T]) gather(c *call[T]) {
	s.mu.Lock()
	for before := 0; c.size > before && c.size < MaxItems/5; {
		before = c.size
		s.mu.Unlock()
		runtime.Gosched()
		s.mu.Lock()
	}
	if c.method.open == c {
		c.method.open = nil
	}
	c.items = make([]T, 0, c.size)
	for _, r := range c.requests {
		r.offset, c.items = len(c.items), append(c.items, r.items...)
	}
}
