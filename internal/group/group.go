// Package group lets concurrent callers share a round trip. No timer waits for
// company: whoever arrives while one trip is on its way joins the next.
package group

import (
	"context"
	"runtime"
	"sync"
	"sync/atomic"
	"time"
)

// MaxItems keeps a trip short, and within every database's limit on parameters.
const MaxItems = 500

// Handing a trip to another goroutine doubles the time of a quick one. So on an idle
// lane whose last trip was this quick, callers make their own, unless they are a crowd.
const quickTrip = 2 * time.Millisecond

// A steady flow of callers holds a trip back for so long at most, or until it has so
// many items. More would gain little, and a yield waits behind every ready goroutine.
const (
	boarding = 100 * time.Microsecond
	plenty   = 100
)

// A Lane makes one trip at a time, but goes on without one whose context has ended,
// as some clients ignore theirs. It has a goroutine only while it has work.
type Lane[T any] struct {
	// Send makes a trip, and writes the answers into items.
	Send func(ctx context.Context, items []T) error

	// Timeout bounds a trip.
	Timeout time.Duration

	// Spare, if set, reports whether a second trip at a time is cheap. Callers too
	// few to gain by sharing then pass each other on a side lane.
	Spare func() bool

	mu    sync.Mutex
	queue []*trip[T]
	shift *shift[T]
	busy  bool
	quick bool // the last trip was, and succeeded
	size  int  // of the last trip: a guess at the next
	crowd int  // the callers of a shared trip, less one for each trip since

	side    *Lane[T]    // set once
	passing atomic.Bool // a caller is on it
}

type trip[T any] struct {
	values  context.Context // of the first caller
	items   []T
	callers int
	err     error
	done    chan struct{}   // nil if the one caller makes the trip itself
	leave   <-chan struct{} // closed when that caller wants to go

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
	if l.busy && l.crowd == 0 && l.Spare != nil && !l.passing.Load() && l.Spare() {
		if l.side == nil {
			l.side = &Lane[T]{Send: l.Send, Timeout: l.Timeout}
		}
		l.passing.Store(true)
		defer l.passing.Store(false)
		l.mu.Unlock()
		return l.side.Do(ctx, items, mayLeave)
	}
	idle := !l.busy
	l.busy = true
	if idle && l.quick && l.crowd == 0 {
		l.mu.Unlock()
		return nil, l.alone(&trip[T]{values: ctx, items: items, leave: leave})
	}
	if n := len(l.queue); n == 0 || len(l.queue[n-1].items)+len(items) > MaxItems {
		l.queue = append(l.queue, &trip[T]{values: ctx, items: make([]T, 0, max(l.size, len(items))), done: make(chan struct{})})
	}
	t := l.queue[len(l.queue)-1]
	seat := len(t.items)
	t.items, t.callers = append(t.items, items...), t.callers+1
	l.mu.Unlock()
	if idle {
		go func() {
			l.gather()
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
	ctx, quick := l.begin(t), false
	// Some clients heed a deadline and no other end of their context.
	if deadline, ok := t.values.Deadline(); ok && t.leave != nil && deadline.Sub(t.start) < l.Timeout {
		var cancel context.CancelFunc
		ctx, cancel = context.WithDeadline(ctx, deadline.Add(leaveGrace))
		defer cancel()
	}
	defer func() {
		if l.end(t.shift) != nil {
			if next := l.next(quick); next != nil {
				go l.drive(next)
			}
		}
	}()
	err := l.Send(ctx, t.items)
	quick = t.wasQuick(err)
	return err
}

func (t *trip[T]) wasQuick(err error) bool {
	return err == nil && time.Since(t.start) < quickTrip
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
	quick := t.wasQuick(err)
	if t.err = err; t.callers > 2 {
		close(t.done)
		l.gather()
	} else {
		defer close(t.done) // once the lane is idle, so that they can make their own trips
	}
	return l.next(quick)
}

// gather yields for as long as callers keep boarding. The end of a trip wakes all of
// its own at once, and the first to come back should not leave without the rest.
func (l *Lane[T]) gather() {
	for start, before := time.Now(), -1; time.Since(start) < boarding; runtime.Gosched() {
		aboard := l.aboard()
		if aboard == before || aboard >= plenty {
			return
		}
		before = aboard
	}
}

// aboard returns the number of items on the next trip.
func (l *Lane[T]) aboard() int {
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.queue) == 0 {
		return 0
	}
	return len(l.queue[0].items)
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
func (l *Lane[T]) next(quick bool) *trip[T] {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.crowd = max(l.crowd-1, 0)
	if l.quick, l.busy = quick, len(l.queue) > 0; !l.busy {
		return nil
	}
	t := l.queue[0]
	l.queue[0] = nil
	if t.callers > 1 {
		l.crowd = max(l.crowd, t.callers)
	}
	l.queue, l.size = l.queue[1:], len(t.items)
	return t
}
