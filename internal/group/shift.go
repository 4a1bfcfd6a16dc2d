package group

import (
	"context"
	"fmt"
	"time"

	"github.com/idempotency/idempotency/internal/coarse"
)

// A shift is a context and a timer that serve all the trips that begin within
// shiftLength, one after another. Only one that is on its way when the shift ends
// is watched. Watching each would add a tenth to a quick trip.
type shift[T any] struct {
	ctx    context.Context
	cancel context.CancelFunc
	start  time.Time

	// Guarded by the lane's mutex.
	trip *trip[T] // on its way
	over bool
}

const (
	shiftLength = 50 * time.Millisecond

	// An answer that is about to come is worth more than a prompt return.
	leaveGrace = 50 * time.Millisecond
)

// begin puts t on a shift, and returns its context.
func (l *Lane[T]) begin(t *trip[T]) context.Context {
	l.mu.Lock()
	defer l.mu.Unlock()
	t.start = time.Now()
	if l.shift == nil || l.shift.over || t.start.Sub(l.shift.start) > shiftLength {
		s := &shift[T]{start: t.start}
		s.ctx, s.cancel = context.WithTimeout(context.Background(), l.Timeout+shiftLength)
		time.AfterFunc(shiftLength, func() { l.watch(s) })
		l.shift = s
	}
	t.shift, l.shift.trip = l.shift, t
	return coarse.WithValues(t.shift.ctx, t.values)
}

// end takes a shift's trip off it. Of the trip's maker and its watcher, the one
// that gets it goes on with the lane; the other gets nil. If the shift is over, its
// context ends here, which also lets the watcher go.
func (l *Lane[T]) end(s *shift[T]) (t *trip[T]) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if t, s.trip = s.trip, nil; s.over {
		s.cancel()
	}
	return t
}

func (l *Lane[T]) watch(s *shift[T]) {
	l.mu.Lock()
	t := s.trip
	s.over = true
	l.mu.Unlock()
	if t != nil {
		select {
		case <-t.leave:
			time.AfterFunc(leaveGrace, s.cancel)
		case <-s.ctx.Done():
		}
		<-s.ctx.Done()
	}
	if l.end(s) == nil {
		return
	}
	if t.done != nil {
		l.fail(t, fmt.Errorf("the store did not answer: %w", s.ctx.Err()))
	}
	l.drive(l.next(false))
}
