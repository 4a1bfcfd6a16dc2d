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

// A Timer counts from its first pause, so work that succeeds at once reads no
// clock. The zero value is ready.
type Timer struct {
	start time.Time
	step  time.Duration
}

// Sleep pauses for a jittered time that doubles with each call. It reports
// whether to try again: not once ctx has ended or limit has passed.
func (t *Timer) Sleep(ctx context.Context, limit time.Duration) bool {
	t.step = min(max(2*t.step, first), longest)
	return t.pause(ctx, nil, t.step/2+rand.N(t.step/2), limit)
}

// Await is like Sleep, but pauses until wake is closed.
func (t *Timer) Await(ctx context.Context, wake <-chan struct{}, limit time.Duration) bool {
	return t.pause(ctx, wake, limit, limit)
}

func (t *Timer) pause(ctx context.Context, wake <-chan struct{}, d, limit time.Duration) bool {
	if t.start.IsZero() {
		t.start = time.Now()
	}
	spent := time.Since(t.start)
	if spent >= limit {
		return false
	}
	select {
	case <-ctx.Done():
		return false
	case <-wake:
	case <-time.After(min(d, limit-spent)):
	}
	return true
}
