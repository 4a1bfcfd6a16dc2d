package integration

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/integration/internal/servers"
)

// proxiedBackends have one address, so that a proxy can stand in for it.
var proxiedBackends = []string{"go-redis", "rueidis", "pgx", "pq", "mariadb"}

// An orderFlow is traffic through two replicas with default settings, under a
// runtime that makes a few instant attempts and then drops the message.
type orderFlow struct {
	drill
	conn     connection
	replicas []consumer
	attempts int
	ending   atomic.Bool
	running  sync.WaitGroup

	mu            sync.Mutex
	orders        []string
	runs, inHand  map[string]int
	acked, errors int
}

func startOrderFlow(t *testing.T, b backend, address string, mode wrapMode, attempts int) *orderFlow {
	f := &orderFlow{attempts: attempts, runs: map[string]int{}, inHand: map[string]int{}}
	f.drill, f.conn = newDrill(t, b, address, mode)
	for _, c := range []connection{f.conn, b.connect(t, address, f.Namespace)} {
		g := c.guard()
		g.Observe = func(_ context.Context, e idempotency.Event) {
			// Only a transaction can be broken by the store's troubles.
			if mode != viaTx && (e.Err != nil || e.Attempt > 1) {
				t.Errorf("%s: the store's trouble reached a delivery: %+v", mode, e)
			}
		}
		f.replicas = append(f.replicas, f.consumer(g, func(_ context.Context, id string) error {
			f.locked(func() { f.runs[id]++ })
			time.Sleep(10 * time.Millisecond)
			return nil
		}))
	}
	for i := range 4 {
		f.running.Go(func() {
			for !f.ending.Load() {
				var ids []string
				f.locked(func() {
					n := len(f.orders)
					ids = []string{nthOrder(n), nthOrder(n + 1)}
					f.orders = append(f.orders, ids...)
				})
				f.deliver(t, f.replicas[i%2], ids)
			}
		})
	}
	t.Cleanup(f.end)
	return f
}

func (f *orderFlow) locked(step func()) {
	f.mu.Lock()
	defer f.mu.Unlock()
	step()
}

func (f *orderFlow) deliver(t *testing.T, consume consumer, ids []string) {
	hold := func(change int) {
		for _, id := range ids {
			f.inHand[id] += change
		}
	}
	f.locked(func() { hold(1) })
	defer f.locked(func() { hold(-1); f.acked++ })
	for rest, attempt := ids, 1; ; attempt++ {
		n, err := consume(t.Context(), rest)
		if rest = rest[n:]; err == nil {
			return
		}
		f.locked(func() { f.errors++ })
		if attempt == f.attempts {
			t.Errorf("%s: dropped %v: %v", f.Mode, rest, err)
			return
		}
	}
}

func (f *orderFlow) awaitProgress(t *testing.T) {
	acked := func() (n int) { f.locked(func() { n = f.acked }); return n }
	from := acked()
	awaitCondition(t, "orders flow", func() bool { return acked() >= from+20 })
}

func (f *orderFlow) end() {
	f.ending.Store(true)
	f.running.Wait()
}

// underTraffic runs fault while every mode has traffic. The fault calls excuse at
// a moment when the orders in hand may come to run twice.
func underTraffic(t *testing.T, b backend, address string, txAttempts int, fault func(excuse func())) {
	var flows []*orderFlow
	for _, mode := range b.wrapModes() {
		attempts := 3
		if mode == viaTx {
			attempts = txAttempts
		}
		flows = append(flows, startOrderFlow(t, b, address, mode, attempts))
	}
	for _, f := range flows {
		f.awaitProgress(t)
	}
	excused := map[*orderFlow]map[string]int{}
	fault(func() {
		for _, f := range flows {
			f.locked(func() { excused[f] = maps.Clone(f.inHand) })
		}
	})
	for _, f := range flows {
		f.awaitProgress(t)
		f.end()
	}
	for _, f := range flows {
		f.deliver(t, f.replicas[0], f.orders) // a record that was lost would now run again
		t.Logf("%s: %d of the runtime's attempts spent", f.Mode, f.errors)
		f.audit(t, f.conn, f.orders, f.runs, excused[f])
	}
}

func TestServerOutage(t *testing.T) {
	takeTurn(t)
	eachAtOnce(t, func(t *testing.T, b backend) {
		started, address := b.start(t)
		server, witness := started[0], b.connect(t, address, "witness")
		for _, fault := range []struct {
			name  string
			crash bool
			down  time.Duration
		}{{"restart after 3 s", false, 3 * time.Second}, {"crash", true, 0}} {
			t.Run(fault.name, func(t *testing.T) {
				underTraffic(t, b, address, 3, func(excuse func()) {
					if fault.crash {
						noFault(t, server.Kill())
						if b.driver == "pgx" || b.driver == "postgres" {
							excuse() // see TestPostgresCrashForgetsUnflushedClaims
						}
					} else {
						noFault(t, server.Stop())
					}
					ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
					defer cancel()
					// With several nodes, some of these ids are the first one's.
					if !slices.ContainsFunc(strings.Split("abcdefghijkl", ""), func(id string) bool {
						_, err := witness.store.Seen(ctx, id)
						return err != nil
					}) {
						t.Error("the store answers without its server")
					}
					time.Sleep(fault.down)
					noFault(t, server.Start())
				})
			})
		}
	}, append([]string{"go-redis-cluster", "go-redis-ring", "rueidis-cluster"}, proxiedBackends...)...)
}

// A first claim does not wait for PostgreSQL's disk, but a record or commit does.
func TestPostgresCrashForgetsUnflushedClaims(t *testing.T) {
	takeTurn(t)
	each(t, func(t *testing.T, b backend) {
		started, address := b.start(t, "wal_writer_delay=10s", "bgwriter_delay=10s", "autovacuum=off")
		// crash reports whether the claim vanished, which any flush can prevent.
		crash := func(mode wrapMode) bool {
			d, c := newDrill(t, b, address, mode)
			d.Lease = hangLimit // neither lapses nor is renewed
			ctx, orders, runs := t.Context(), []string{"done", "running"}, map[string]int{}
			crashed, beside := false, false
			count := func(_ context.Context, id string) error { runs[id]++; return nil }
			_, err := d.consumer(c.guard(), func(ctx context.Context, id string) error {
				if id == "running" && !crashed { // a transaction that loses its connection runs again
					crashed = true
					noFault(t, errors.Join(started[0].Kill(), started[0].Start()))
					impatient := d
					impatient.Wait = -1
					n, err := impatient.consumer(b.connect(t, address, d.Namespace).guard(), count)(ctx, orders)
					if beside = err == nil; !beside && (n != 1 || !errors.Is(err, idempotency.ErrInFlight)) {
						t.Errorf("%s: the copies got %d, %v", mode, n, err)
					}
				}
				return count(ctx, id)
			})(ctx, orders)
			noFault(t, err)
			_, err = d.consumer(c.guard(), count)(ctx, orders)
			noFault(t, err)
			d.audit(t, c, orders, runs, map[string]int{"running": 1})
			return beside
		}
		for _, mode := range []wrapMode{viaWrap, viaTx} {
			for tries := 1; !crash(mode); tries++ {
				if tries == 5 {
					t.Fatalf("%s: the claim survived %d crashes", mode, tries)
				}
			}
		}
	}, "pgx")
}

func TestLostReplies(t *testing.T) {
	takeTurn(t)
	eachAtOnce(t, func(t *testing.T, b backend) {
		path := b.behindProxies(t)
		proxy, address := path.proxies[0], path.address
		for _, mode := range b.wrapModes() {
			t.Run("each in turn/"+string(mode), func(t *testing.T) { dropEachReply(t, b, address, mode, proxy) })
		}
		awaitDrops := func(t *testing.T, n int, least time.Duration) {
			from := proxy.Dropped()
			time.Sleep(least)
			awaitCondition(t, "replies are lost", func() bool { return proxy.Dropped() >= from+n })
			t.Log(proxy.Dropped()-from, "replies lost")
		}
		t.Run("at random", func(t *testing.T) {
			// A delivery's second lost connection is the handler's failure, and that can happen three times.
			underTraffic(t, b, address, 50, func(func()) {
				proxy.DropRandomly(0.05, 1)
				defer proxy.DropRandomly(0, 0)
				awaitDrops(t, 40, 0)
			})
		})
		t.Run("black hole", func(t *testing.T) {
			underTraffic(t, b, address, 3, func(func()) {
				proxy.BlackHole(true)
				defer proxy.BlackHole(false)
				awaitDrops(t, 1, 4200*time.Millisecond) // a round trip times out after a quarter of a lease
			})
		})
	}, proxiedBackends...)
}

// dropEachReply delivers an order that fails once, succeeds, and comes again. It
// does so once for every reply that this takes, and loses that reply.
func dropEachReply(t *testing.T, b backend, address string, mode wrapMode, proxy *servers.Proxy) {
	d, c := newDrill(t, b, address, mode)
	if c.db != nil {
		c.db.SetMaxOpenConns(1) // keeps the replies in one order
	}
	var (
		orders   []string
		attempts []int
		runs     = map[string]int{}
		failed   = map[string]bool{}
		hits     = map[string]int{}
		dropped  = proxy.Dropped()

		succeeded bool // the handler has, in this delivery
	)
	passed := func(step string) {
		if now := proxy.Dropped(); now > dropped {
			hits[step]++
			dropped = now
		}
	}
	g := c.guard()
	g.Observe = func(_ context.Context, e idempotency.Event) {
		if e.Attempt > 0 {
			attempts = append(attempts, e.Attempt)
		}
		switch {
		case errors.Is(e.Err, errOrderFailed):
			passed("release")
		case e.Err != nil:
			t.Errorf("a lost reply reached a delivery: %+v", e)
		case succeeded:
			passed("record")
		default:
			passed("duplicate")
		}
		succeeded = false
	}
	consume := d.consumer(g, func(_ context.Context, id string) error {
		passed("claim")
		if !failed[id] {
			failed[id] = true
			return errOrderFailed
		}
		runs[id]++
		succeeded = true
		return nil
	})
	play := func() {
		id := fmt.Sprint(len(orders))
		orders, attempts = append(orders, id), nil
		var err error
		for range 4 {
			_, err = consume(t.Context(), []string{id})
		}
		// A transaction whose rollback gets no reply has lost its connection, and is not counted.
		if err != nil || !slices.Equal(attempts, []int{1, 2}) && (mode != viaTx || !slices.Equal(attempts, []int{1})) {
			t.Errorf("order %s: attempts %v, last error %v", id, attempts, err)
		}
	}
	for reply, before := 0, -1; dropped > before; reply++ {
		play() // reconnects, and prepares the statements
		before = dropped
		proxy.DropReplyAfter(reply)
		play()
		proxy.DropReplies(0)
	}
	t.Log("replies lost:", hits)
	for _, step := range []string{"claim", "release", "record", "duplicate"} {
		if hits[step] == 0 {
			t.Errorf("no reply to a %s was lost", step)
		}
	}
	d.audit(t, c, orders, runs, nil)
}
