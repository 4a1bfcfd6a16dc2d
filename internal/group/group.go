// Package group lets concurrent callers share a round trip. No timer waits for
// company: whoever arrives while one trip is on its way joins the next.
package group

import (
	"context"
	"runtime"
	"sync"
	"time"
)

// MaxItems keeps a trip short, and within every database's limit on parameters.
const MaxItems = 500

// Handing a trip to another goroutine doubles the time of a quick one. So on an
// idle lane whose last trip was this quick, and for one caller, the next makes its own.
const quickTrip = 2 * time.Millisecond

// A Lane makes one trip at a time, but goes on without one whose context has ended,
// as some clients ignore theirs. It has a goroutine only while it has work.
type Lane[T any] struct {
	// Send makes a trip, and writes the answers into items.
	Send func(ctx context.Context, items []T) error

	// Timeout bounds a trip.
	Timeout time.Duration

	mu    sync.Mutex
	queue []*trip[T]
	shift *shift[T]
	busy  bool
	solo  bool // the last trip was quick, succeeded, and had one caller
	size  int  // of the last trip: a guess at the next
}

type trip[T any] struct {
	values context.Context // of the first caller
	items  []T
	shared bool // by several callers
	err    error
	done   chan struct{}   // nil if the one caller makes the trip itself
	leave  <-chan struct{} // closed when that caller wants to go

	start time.Time
	shift *shift[T]
}

// Do sends up to MaxItems items, and overwrites them with their answers. If
// mayLeave is set, it returns when ctx ends, with a channel that is closed when
// the trip is over. A caller that makes its own trip returns when Send does, whose
// context then ends just after ctx.
func (l *Lane[T]) Do(ctx context.Context, items []T, mayLeave bool) (pending <-chan struct{}, err error) {
	var leave <-chan struct{}
	if mayLeave {
		leave = ctx.Done()
	}
	l.mu.Lock()
	idle := !l.busy
	l.busy = true
	if idle && l.solo {
		l.mu.Unlock()
		return nil, l.alone(&trip[T]{values: ctx, items: items, leave: leave})
	}
	if n := len(l.queue); n == 0 || len(l.queue[n-1].items)+len(items) > MaxItems {
		l.queue = append(l.queue, &trip[T]{values: ctx, items: make([]T, 0, max(l.size, len(items))), done: make(chan struct{})})
	}
	t := l.queue[len(l.queue)-1]
	seat := len(t.items)
	t.items, t.shared = append(t.items, items...), seat > 0
	l.mu.Unlock()
	if idle {
		go func() {
			// The end of a trip wakes all its callers at once. Let the others arrive.
			runtime.Gosched()
			l.drive(l.next(false))
		}()
	}

	select {
	case <-leave:
		return t.done, ctx.Err()
	case <-t.done:
	}
	if t.err == nil {
		copy(items, t.items[seat:])
	}
	return nil, t.err
}

func (l *Lane[T]) alone(t *trip[T]) error {
	ctx, solo := l.begin(t), false
	// Some clients heed a deadline and no other end of their context.
	if deadline, ok := t.values.Deadline(); ok && t.leave != nil && deadline.Sub(t.start) < l.Timeout {
		var cancel context.CancelFunc
		ctx, cancel = context.WithDeadline(ctx, deadline.Add(leaveGrace))
		defer cancel()
	}
	defer func() {
		if l.end(t.shift) != nil {
			if next := l.next(solo); next != nil {
				go l.drive(next)
			}
		}
	}()
	err := l.Send(ctx, t.items)
	solo = t.wasSolo(err)
	return err
}

func (t *trip[T]) wasSolo(err error) bool {
	return err == nil && !t.shared && time.Since(t.start) < quickTrip
}

// drive makes trips, from t on, until none is queued.
func (l *Lane[T]) drive(t *trip[T]) {
	for t != nil {
		t = l.make(t)
	}
}

// make makes a trip and returns the next, unless it took too long.
func (l *Lane[T]) make(t *trip[T]) *trip[T] {
	err := l.Send(l.begin(t), t.items)
	if l.end(t.shift) == nil {
		return nil
	}
	next := l.next(t.wasSolo(err))
	t.err = err
	close(t.done)
	return next
}

// fail ends a trip that timed out, and the queue behind it: each of those could
// take as long, and no caller should wait for the sum.
func (l *Lane[T]) fail(t *trip[T], err error) {
	l.mu.Lock()
	queue := l.queue
	l.queue = nil
	l.mu.Unlock()
	for _, t := range append(queue, t) {
		t.err = err
		close(t.done)
	}
}

// next takes a trip off the queue, or leaves the lane idle.
func (l *Lane[T]) next(solo bool) *trip[T] {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.solo, l.busy = solo, len(l.queue) > 0; !l.busy {
		return nil
	}
	t := l.queue[0]
	l.queue[0] = nil
	l.queue, l.size = l.queue[1:], len(t.items)
	return t
}
