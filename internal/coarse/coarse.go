// Package coarse makes timeouts that share a timer. Starting a timer can wake
// another thread, which costs a tenth of a round trip to a nearby server.
package coarse

import (
	"context"
	"sync/atomic"
	"time"
)

// A Timeout is safe for concurrent use.
type Timeout struct {
	length  time.Duration
	current atomic.Pointer[period]
}

type period struct {
	start  time.Time
	ctx    context.Context
	cancel context.CancelFunc // never called: others may be using ctx, and it ends by itself
}

// New returns a Timeout whose contexts last for length, or up to a 16th more.
func New(length time.Duration) *Timeout { return &Timeout{length: length} }

// Detach returns a context that has the values of ctx, and ends only by the timeout.
func (t *Timeout) Detach(ctx context.Context) context.Context {
	p := t.current.Load()
	if p == nil || time.Since(p.start) > t.length/16 {
		p = &period{start: time.Now()}
		p.ctx, p.cancel = context.WithTimeout(context.Background(), t.length+t.length/16)
		t.current.Store(p)
	}
	return WithValues(p.ctx, ctx)
}

// WithValues returns a context that ends with timeout and has the other's values.
func WithValues(timeout, values context.Context) context.Context { return &detached{timeout, values} }

type detached struct {
	context.Context
	values context.Context
}

// Value asks the timeout first, as package context finds a parent this way.
func (d *detached) Value(key any) any {
	if v := d.Context.Value(key); v != nil {
		return v
	}
	return d.values.Value(key)
}
