package integration

import (
	"context"
	"runtime"
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/idempotency/idempotency/integration/internal/servers"
)

// Not parallel, as it looks at every goroutine.
func TestNoGoroutineOrConnectionIsLeft(t *testing.T) {
	each(t, func(t *testing.T, b backend) {
		path := b.behindProxies(t)
		address, connections := path.address, func() (n int) {
			path.each(func(p *servers.Proxy) { n += p.Conns() })
			return n
		}
		before := goleak.IgnoreCurrent()
		for _, mode := range b.wrapModes() {
			d, c := newDrill(t, b, address, mode)
			endHandlersEveryWay(t, d, c)
			if c.db != nil { // before Close, which would hide a connection that was never given back
				c.db.SetMaxIdleConns(0)
				awaitCondition(t, "the pool is empty", func() bool { return c.db.Stats().InUse+connections() == 0 })
			}
			noFault(t, c.Close())
			awaitCondition(t, "the connections close", func() bool { return connections() == 0 })
		}
		// Each call waits only a moment for goroutines that are ending.
		err := goleak.Find(before)
		for tries := 0; err != nil && tries < 20; tries++ {
			err = goleak.Find(before)
		}
		noFault(t, err)
	}, append([]string{"sqlite"}, proxiedBackends...)...)
}

func endHandlersEveryWay(t *testing.T, d drill, c connection) {
	d.Lease, d.Wait = 400*time.Millisecond, hangLimit
	type cancelKey struct{}
	endings := map[string]func(context.Context) error{
		"succeeds": func(context.Context) error { return nil },
		"renews":   func(context.Context) error { time.Sleep(d.Lease / 2); return nil },
		"fails":    func(context.Context) error { return errOrderFailed },
		"panics":   func(context.Context) error { panic(errOrderFailed) },
		"exits":    func(context.Context) error { runtime.Goexit(); return nil },
		"cancels": func(ctx context.Context) error {
			ctx.Value(cancelKey{}).(context.CancelFunc)()
			return ctx.Err()
		},
	}
	var reached sync.Map
	consume := d.consumer(c.guard(), func(ctx context.Context, id string) error {
		reached.Store(id, true)
		return endings[id](ctx)
	})
	var copies sync.WaitGroup
	for id := range endings {
		// The impatient copies leave while they claim or wait.
		for _, limit := range []time.Duration{hangLimit, hangLimit, 100 * time.Microsecond, 2 * time.Millisecond, 20 * time.Millisecond} {
			copies.Go(func() {
				defer func() {
					if p := recover(); p != nil && id != "panics" {
						t.Errorf("%s: %s: panic: %v", d.Mode, id, p)
					}
				}()
				ctx, cancel := context.WithCancel(context.Background()) // the test's context would end what leaks
				time.AfterFunc(limit, cancel)
				_, _ = consume(context.WithValue(ctx, cancelKey{}, cancel), []string{"succeeds", id})
			})
		}
	}
	copies.Wait()
	for id := range endings {
		if _, ok := reached.Load(id); !ok {
			t.Errorf("%s: the handler that %s never ran", d.Mode, id)
		}
	}
}
