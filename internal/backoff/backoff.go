// Package backoff paces retries and bounds their total time.
package backoff

import (
	"context"
	"math/rand/v2"
	"time"
)

const (
	first   = 2 * time.Millisecond
	longest = 200 * time.Millisecond
)

// A Timer counts from its first pause, so work that succeeds at once reads no clock.
type Timer struct {
	Limit time.Duration

	start time.Time
	step  time.Duration
}

// Start makes t count from the given time, unless it is counting already.
func (t *Timer) Start(from time.Time) {
	if t.start.IsZero() {
		t.start = from
	}
}

// Left returns what remains of the limit, and false if t is not counting yet.
func (t *Timer) Left() (time.Duration, bool) {
	if t.start.IsZero() {
		return t.Limit, false
	}
	return max(t.Limit, 0) - time.Since(t.start), true
}

// Sleep pauses for a jittered time that doubles with each call. It reports
// whether to try again: not once ctx has ended or the limit has passed.
func (t *Timer) Sleep(ctx context.Context) bool {
	t.step = min(max(2*t.step, first), longest)
	return t.pause(ctx, nil, t.step/2+rand.N(t.step/2))
}

// Await is like Sleep, but pauses until wake is closed.
func (t *Timer) Await(ctx context.Context, wake <-chan struct{}) bool {
	return t.pause(ctx, wake, t.Limit)
}

func (t *Timer) pause(ctx context.Context, wake <-chan struct{}, d time.Duration) bool {
	t.Start(time.Now())
	left, _ := t.Left()
	if left <= 0 || ctx.Err() != nil {
		return false
	}
	select {
	case <-ctx.Done():
		return false
	case <-wake:
	case <-time.After(min(d, left)):
	}
	return true
}
