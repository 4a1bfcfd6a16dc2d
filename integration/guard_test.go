package integration

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"runtime/debug"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/redisstore"
	"github.com/idempotency/idempotency/sqlstore"
)

var errDeclined = errors.New("declined")

// eachAtOnce is each for tests that mostly wait, which -parallel would queue.
func eachAtOnce(t *testing.T, test func(*testing.T, backend), names ...string) {
	var wg sync.WaitGroup
	for _, b := range backends {
		if len(names) == 0 || slices.Contains(names, b.name) {
			wg.Go(func() { each(t, test, b.name) })
		}
	}
	wg.Wait()
}

func atOnce(n int, f func(i int)) {
	var wg sync.WaitGroup
	for i := range n {
		wg.Go(func() { f(i) })
	}
	wg.Wait()
}

func wantErr(t *testing.T, got, want error) {
	t.Helper()
	if !errors.Is(got, want) {
		t.Errorf("got the error %v, want %v", got, want)
	}
}

func wantEqual[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %v, want %v", what, got, want)
	}
}

func wantSeen(t *testing.T, store idempotency.Store, id string, want bool) {
	t.Helper()
	if seen, err := store.Seen(t.Context(), id); seen != want || err != nil {
		t.Errorf("Seen(%q) = %v, %v; want %v", id, seen, err, want)
	}
}

// A runCounter is a handler that succeeds.
type runCounter struct{ atomic.Int64 }

func (c *runCounter) handle(context.Context, string) error { c.Add(1); return nil }

func decline(context.Context, string) error { return errDeclined }

// replicaGuards returns n guards of one new consumer, each on its own connection.
func (b backend) replicaGuards(t *testing.T, address string, n int) []idempotency.Guard[string] {
	namespace, guards := rand.Text(), make([]idempotency.Guard[string], n)
	for i := range guards {
		guards[i] = b.connect(t, address, namespace).guard()
		guards[i].Wait = time.Minute
	}
	return guards
}

// A claimSpy tells a test what the store has answered.
type claimSpy struct {
	idempotency.Claimer
	claimed, renewed func([]idempotency.Claim)
}

func (s claimSpy) Claim(ctx context.Context, claims []idempotency.Claim, lease time.Duration) error {
	defer s.claimed(claims)
	return s.Claimer.Claim(ctx, claims, lease)
}

func (s claimSpy) Renew(ctx context.Context, claims []idempotency.Claim, lease time.Duration) error {
	defer s.renewed(claims)
	return s.Claimer.Renew(ctx, claims, lease)
}

// answered spies on g, and closes the channel once n answers have had the state.
func answered(g *idempotency.Guard[string], state idempotency.ClaimState, n int64, renewals bool) <-chan struct{} {
	var count atomic.Int64
	reached := make(chan struct{})
	spy := claimSpy{g.Store.(idempotency.Claimer), func(claims []idempotency.Claim) {
		for _, c := range claims {
			if c.State == state && count.Add(1) == n {
				close(reached)
			}
		}
	}, func([]idempotency.Claim) {}}
	if renewals {
		spy.claimed, spy.renewed = spy.renewed, spy.claimed
	}
	g.Store = spy
	return reached
}

func TestGuardAcrossConnections(t *testing.T) {
	eachAtOnce(t, func(t *testing.T, b backend) {
		_, address := b.borrow(t)
		gs, ctx := b.replicaGuards(t, address, 4), t.Context()

		t.Run("each consumer runs once", func(t *testing.T) {
			var billing, email runCounter
			wantErr(t, gs[0].Wrap(billing.handle)(ctx, "shared"), nil)
			wantErr(t, b.connect(t, address, rand.Text()).guard().Wrap(email.handle)(ctx, "shared"), nil)
			wantErr(t, gs[1].Wrap(billing.handle)(ctx, "shared"), nil)
			wantEqual(t, "runs of billing and email", [2]int64{billing.Load(), email.Load()}, [2]int64{1, 1})
		})
		t.Run("64 copies", func(t *testing.T) {
			var started, ended atomic.Int64
			atOnce(64, func(i int) {
				wantErr(t, gs[i%len(gs)].Wrap(func(context.Context, string) error {
					started.Add(1)
					time.Sleep(100 * time.Millisecond)
					ended.Add(1)
					return nil
				})(ctx, "copied"), nil)
				wantEqual(t, "runs ended when a copy returned", ended.Load(), 1)
			})
			wantEqual(t, "runs", started.Load(), 1)
		})
		t.Run("a waiting copy runs when the first fails", func(t *testing.T) {
			var runs runCounter
			second, result := gs[1], make(chan error, 1)
			waiting := answered(&second, idempotency.Running, 1, false)
			err := gs[0].Wrap(func(_ context.Context, id string) error {
				go func() { result <- second.Wrap(runs.handle)(ctx, id) }()
				select {
				case <-waiting:
				case <-time.After(time.Minute):
					t.Error("the copy was not held back")
				}
				return errDeclined
			})(ctx, "failing")
			if !errors.Is(err, errDeclined) {
				t.Fatal(err)
			}
			wantErr(t, <-result, nil)
			wantEqual(t, "runs of the copy", runs.Load(), 1)
		})
		t.Run("fingerprint", func(t *testing.T) {
			var runs runCounter
			for i, step := range []struct {
				content string
				want    error
			}{{"X", nil}, {"X", nil}, {"Y", idempotency.ErrIDReused}} {
				g := gs[i]
				g.Fingerprint = func(string) string { return strings.Repeat("\x00\xff", 100) + step.content }
				wantErr(t, g.Wrap(runs.handle)(ctx, "printed"), step.want)
			}
			wantEqual(t, "runs", runs.Load(), 1)
		})
		t.Run("attempts", func(t *testing.T) {
			var causes []error
			deadLetter := func(_ context.Context, _ string, cause error) error { causes = append(causes, cause); return nil }
			for i, step := range []struct {
				hook func(context.Context, string, error) error
				want error
			}{
				{deadLetter, errDeclined}, {deadLetter, nil}, // and the count starts afresh
				{nil, errDeclined}, {nil, errDeclined}, {nil, idempotency.ErrExhausted},
			} {
				g := gs[i%len(gs)]
				g.MaxAttempts, g.DeadLetter = 2, step.hook
				wantErr(t, g.Wrap(decline)(ctx, "poison"), step.want)
			}
			wantEqual(t, "dead letters", fmt.Sprint(causes), "[declined]")
		})
		t.Run("cancelled as the handler returns", func(t *testing.T) {
			for result, reruns := range map[error]int64{nil: 0, errDeclined: 1} {
				id, next := rand.Text(), gs[1]
				ending, cancel := context.WithCancel(ctx)
				wantErr(t, gs[0].Wrap(func(context.Context, string) error { cancel(); return result })(ending, id), result)
				var runs runCounter
				next.Wait, next.MaxAttempts = -1, 1
				wantErr(t, next.Wrap(runs.handle)(ctx, id), nil)
				wantEqual(t, "runs of the next copy", runs.Load(), reruns)
			}
		})
	})
}

func skipBulkOnRacedSQLite(t *testing.T, b backend) {
	info, ok := debug.ReadBuildInfo()
	if ok && b.dialect == sqlstore.SQLite && slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"}) {
		t.Skip("this SQLite is Go code, which the race detector slows twentyfold")
	}
}

// A few workers may pass each other, but not on connections that are opened for it.
func TestFewWorkersKeepTheirConnections(t *testing.T) {
	eachAtOnce(t, func(t *testing.T, b backend) {
		c := b.connect(t, b.borrowAsAdvised(t), "few") // with the default pool, which keeps two
		var runs atomic.Int32
		h := c.guard().Wrap(func(context.Context, string) error {
			time.Sleep(time.Duration(runs.Add(1)%4) * time.Millisecond)
			return nil
		})
		atOnce(4, func(worker int) {
			for n := range 200 {
				wantErr(t, h(t.Context(), fmt.Sprint(worker, "/", n)), nil)
			}
		})
		wantEqual(t, "runs", runs.Load(), 800)
		if closed := c.db.Stats().MaxIdleClosed; closed > 5 {
			t.Errorf("the pool closed %d connections", closed)
		}
	}, sqlBackends...)
}

func TestBatchOfTenThousand(t *testing.T) {
	const distinct, doneBefore = 8000, 1000
	ids := make([]string, 10_000)
	for i := range ids {
		ids[i] = strconv.Itoa(i % distinct)
	}
	eachAtOnce(t, func(t *testing.T, b backend) {
		skipBulkOnRacedSQLite(t, b)
		_, address := b.borrow(t)
		gs := b.replicaGuards(t, address, 2)
		var got []string
		deliver := func(g idempotency.Guard[string], ids []string, until <-chan struct{}) {
			n, err := g.WrapBatch(func(ctx context.Context, ms []string) (int, error) {
				if until != nil {
					select {
					case <-until:
					case <-ctx.Done():
						return 0, context.Cause(ctx)
					}
				}
				got = append(got, ms...)
				return len(ms), nil
			})(t.Context(), ids)
			if n != len(ids) || err != nil {
				t.Fatalf("finished %d of %d: %v", n, len(ids), err)
			}
		}
		deliver(gs[0], ids[:doneBefore], nil)
		renewed := answered(&gs[1], idempotency.Acquired, distinct-doneBefore, true)
		deliver(gs[1], ids, renewed)
		deliver(gs[0], ids, nil)
		if !slices.Equal(got, ids[:distinct]) {
			t.Errorf("the handler got %d messages, want each of %d once and in order", len(got), distinct)
		}
	}, "go-redis", "go-redis-cluster", "rueidis-cluster", "pgx", "pq", "mariadb", "sqlite")
}

// contendForIDs delivers each of some ids to every guard at once. Each id fails
// its first run, so that claims, releases, take-overs and records all collide.
func contendForIDs(t *testing.T, gs []idempotency.Guard[string], during func()) {
	var runs [16]atomic.Int64
	var failures atomic.Int64
	prefix := rand.Text() + "'\\\x00\xff?{now}"
	handlers := make([]func(context.Context, string) error, len(gs))
	for i, g := range gs {
		g.Wait, g.MaxAttempts, g.Fingerprint = time.Minute, 2, func(id string) string { return id }
		handlers[i] = g.Wrap(func(_ context.Context, id string) error {
			if during(); runs[id[len(prefix)]].Add(1) == 1 {
				return errDeclined
			}
			return nil
		})
	}
	atOnce(3*len(runs)*len(gs), func(i int) {
		if err := handlers[i%len(gs)](t.Context(), prefix+string(rune(i/len(gs)%len(runs)))); err != nil {
			wantErr(t, err, errDeclined)
			failures.Add(1)
		}
	})
	wantEqual(t, "failed deliveries", failures.Load(), int64(len(runs)))
	for i := range runs {
		wantEqual(t, "runs of an id", runs[i].Load(), 2)
	}
}

func TestScriptFlush(t *testing.T) {
	each(t, func(t *testing.T, b backend) {
		_, address := b.borrow(t)
		client := b.redisClient(t, address)
		contendForIDs(t, b.replicaGuards(t, address, 2), func() {
			flush := []redisstore.Command{{Name: []string{"SCRIPT"}, Key: "FLUSH"}}
			client.Do(t.Context(), flush)
			wantEqual(t, "SCRIPT FLUSH", flush[0].Reply, "OK")
		})
	}, "go-redis", "rueidis")
}
