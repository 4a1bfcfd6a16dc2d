package integration

import (
	"context"
	"errors"
	"sync"
	"testing"
	"time"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/integration/internal/servers"
)

const defaultLease = 15 * time.Second

// A firewall forgets every connection of a full pool, while eight handlers run.
func TestDroppedConnectionsLoseNoRecord(t *testing.T) {
	t.Parallel()
	eachUsage(t, func(t *testing.T, u usage) {
		cases := map[string]time.Duration{"as they return": 0, "before they renew": defaultLease + time.Second}
		if u.tx { // whose own connections go too, so its handlers would only run again
			delete(cases, "before they renew")
		}
		runAtOnce(t, cases, func(t *testing.T, remaining time.Duration) { dropConnections(t, u, remaining) })
	}, serverClients...)
}

func dropConnections(t *testing.T, u usage, remaining time.Duration) {
	path, orders, running := u.behindProxies(t), numbered("order", 8), newGate(t)
	poolSize := len(orders)
	if u.pgxpool && remaining > 0 { // which keeps the place of an idle connection for 15 s after its ping fails
		poolSize *= 2
	}
	s := u.subscribe(t, path.address, poolSize)
	if s.db != nil {
		s.fillPool(t, len(orders))
	} else {
		path.each(func(p *servers.Proxy) { p.Delay(20 * time.Millisecond) })
		atOnce(32, func(i int) { wantSeen(t, s.store, string(rune('a'+i)), false) })
		path.each(func(p *servers.Proxy) { p.Delay(0) })
	}
	handle := s.wrap(s.guard(), func(ctx context.Context, id string) error {
		return errors.Join(running.hold(ctx, id), context.Cause(ctx))
	})
	wait := meanwhile(t, func() { deliverAll(t, handle, len(orders), orders) })
	running.await(t, len(orders))
	path.each((*servers.Proxy).Darken)
	time.Sleep(remaining)
	running.open()
	start := time.Now()
	wait()
	t.Log("the deliveries returned after", time.Since(start).Round(time.Millisecond))
	s.wantOnce(t, path.direct, orders...)
	deliverAll(t, handle, len(orders), numbered("later", 16))
}

// The runtime makes three attempts, and each round trip takes seconds.
func TestSlowStoreSlowsDeliveriesAndStopsNone(t *testing.T) {
	t.Parallel()
	eachUsage(t, func(t *testing.T, u usage) {
		path, orders := u.behindProxies(t), numbered("order", 4)
		s := u.subscribe(t, path.address, 16)
		handle := s.wrap(s.guard(), nil)
		deliverAll(t, handle, len(orders), numbered("earlier", 16))
		time.Sleep(1100 * time.Millisecond) // pgx now spends a round trip on a ping, so the first answer comes too late
		roundTrip := 4 * time.Second
		if u.pgxpool { // whose new connection takes four trips to its first answer, and they must fit in a lease
			roundTrip = 3 * time.Second
		} else if u.driver == "mysql" && servers.IsMySQL() { // where it takes up to six
			roundTrip = 2 * time.Second
		}
		path.each(func(p *servers.Proxy) { p.Delay(roundTrip / 2) })
		start := time.Now()
		deliverAll(t, func(ctx context.Context, id string) (err error) {
			for range 3 {
				if err = handle(ctx, id); err == nil {
					break
				}
				t.Log(id, "after", time.Since(start).Round(time.Second), err)
			}
			return err
		}, len(orders), orders)
		t.Log("the deliveries took", time.Since(start).Round(time.Second))
		path.each(func(p *servers.Proxy) { p.Delay(0) })
		s.wantOnce(t, path.direct, orders...)
	}, serverClients...)
}

func TestDeadlineHoldsWhenTheStoreGoesDark(t *testing.T) {
	const grace = 4 * time.Second // half a second, on a machine with nothing else to do
	t.Parallel()
	eachUsage(t, func(t *testing.T, u usage) {
		path := u.behindProxies(t)
		if u.name == "pq" { // nothing else ends its wait for a server's greeting
			path.address = withParams(path.address, "connect_timeout=5")
		}
		s := u.subscribe(t, path.address, 4)
		var event idempotency.Event
		g := s.guard()
		g.Observe = func(_ context.Context, e idempotency.Event) { event = e }
		var darken sync.Once
		handle := s.wrap(g, func(ctx context.Context, _ string) error {
			darken.Do(func() {
				deadline, _ := ctx.Deadline()
				time.Sleep(time.Until(deadline) - time.Second)
				path.each(func(p *servers.Proxy) { p.Vanish(true) })
			})
			return nil
		})
		deliver := func(id string, limit time.Duration) error {
			deadline := time.Now().Add(limit)
			ctx, cancel := context.WithDeadline(t.Context(), deadline)
			defer cancel()
			err := handle(ctx, id)
			late := time.Since(deadline).Round(time.Millisecond)
			if t.Log(id, "returned", late, "after its deadline"); late > grace {
				t.Fail()
			}
			return err
		}

		if err := deliver("handled", 10*time.Second); u.tx {
			wantErr(t, err, idempotency.ErrUnavailable)
		} else {
			wantErr(t, err, nil)
			wantEqual(t, "outcome", event.Outcome, idempotency.Unrecorded)
		}
		wantErr(t, deliver("unclaimed", time.Second), idempotency.ErrUnavailable)

		path.each(func(p *servers.Proxy) { p.Vanish(false) })
		if u.tx {
			deliverAll(t, handle, 1, []string{"handled"})
		}
		witness := u.connect(t, path.direct, s.Namespace)
		awaitCondition(t, "the record lands", func() bool {
			time.Sleep(100 * time.Millisecond)
			seen, _ := witness.store.Seen(t.Context(), "handled")
			return seen
		})
		s.wantOnce(t, path.direct, "handled")
	}, serverClients...)
}
