// Package group lets concurrent callers share a round trip. Nobody waits for
// company: whoever arrives while one trip is on its way joins the next.
package group

import (
	"context"
	"fmt"
	"sync"
	"time"
)

// MaxItems keeps a trip short, and within every database's limit on parameters.
const MaxItems = 500

// A Lane makes one trip at a time. It has a goroutine only while it has work.
type Lane[T any] struct {
	// Send makes a trip, and writes the answers into items.
	Send func(ctx context.Context, items []T) error

	// Timeout bounds a trip. The lane then goes on without it, as some clients
	// ignore their context.
	Timeout time.Duration

	mu    sync.Mutex
	queue []*trip[T]
	busy  bool
	last  int // items in the last trip: a guess at the next
}

type trip[T any] struct {
	values context.Context // of the first caller
	items  []T
	err    error
	done   chan struct{}
}

// A Seat is the place of some items on a trip.
type Seat[T any] struct {
	trip     *trip[T]
	from, to int
}

// Join copies up to MaxItems items onto the next trip with room for them.
func (l *Lane[T]) Join(ctx context.Context, items []T) Seat[T] {
	l.mu.Lock()
	defer l.mu.Unlock()
	if n := len(l.queue); n == 0 || len(l.queue[n-1].items)+len(items) > MaxItems {
		l.queue = append(l.queue, &trip[T]{values: ctx, items: make([]T, 0, max(l.last, len(items))), done: make(chan struct{})})
	}
	t := l.queue[len(l.queue)-1]
	t.items = append(t.items, items...)
	if !l.busy {
		l.busy = true
		go l.drive()
	}
	return Seat[T]{t, len(t.items) - len(items), len(t.items)}
}

// Done is closed when the trip is over.
func (s Seat[T]) Done() <-chan struct{} { return s.trip.done }

// Result waits for the trip and returns the seat's items, with their answers.
func (s Seat[T]) Result() ([]T, error) {
	if <-s.trip.done; s.trip.err != nil {
		return nil, s.trip.err
	}
	return s.trip.items[s.from:s.to], nil
}

func (l *Lane[T]) drive() {
	for t := l.next(); t != nil; t = l.next() {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(t.values), l.Timeout)
		inTime := context.AfterFunc(ctx, func() {
			l.fail(t, fmt.Errorf("no answer in %v: %w", l.Timeout, ctx.Err()))
			l.drive()
		})
		err := l.Send(ctx, t.items)
		ours := inTime()
		cancel()
		if !ours {
			return
		}
		t.err = err
		close(t.done)
	}
}

// fail ends a trip that timed out, and the queue behind it: each of those could
// take as long, and no caller should wait for the sum.
func (l *Lane[T]) fail(t *trip[T], err error) {
	l.mu.Lock()
	trips := append(l.queue, t) //nolint:gocritic // the queue is given up
	l.queue = nil
	l.mu.Unlock()
	for _, t := range trips {
		t.err = err
		close(t.done)
	}
}

func (l *Lane[T]) next() *trip[T] {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.busy = len(l.queue) > 0; !l.busy {
		return nil
	}
	t := l.queue[0]
	l.queue[0] = nil
	l.queue, l.last = l.queue[1:], len(t.items)
	return t
}
