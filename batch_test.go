package idempotency_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/idempotency/idempotency"
)

type batchHandler = func(context.Context, []envelope) (int, error)

// batch reads "a b=x -" as a, b with content x, and a message with no id.
func batch(text string) (ms []envelope) {
	for _, word := range strings.Fields(text) {
		id, content, _ := strings.Cut(word, "=")
		ms = append(ms, envelope{Job: content, Meta: meta{ID: strings.Trim(id, "-")}})
	}
	return ms
}

// calls is a batch handler that notes what it gets, and stops at the ids "bad"
// and "poison" with an error and a panic.
type calls []string

func (c *calls) handle(_ context.Context, ms []envelope) (int, error) {
	var ids []string
	for _, m := range ms {
		ids = append(ids, m.Meta.ID)
	}
	*c = append(*c, strings.Join(ids, " "))
	clear(ms) // the slice is the handler's own
	if i := slices.Index(ids, "bad"); i >= 0 {
		return i, errBoom
	}
	if slices.Contains(ids, "poison") {
		panic(errPanic)
	}
	return len(ms), nil
}

func (c *calls) String() string { return strings.Join(*c, " | ") }

func tryBatch(ctx context.Context, h batchHandler, ms []envelope) (n int, err error) {
	err = try(ctx, func(ctx context.Context, _ envelope) (err error) { n, err = h(ctx, ms); return err }, envelope{})
	return n, err
}

func wantBatch(t *testing.T, h batchHandler, text string, wantN int, wantErr error) {
	t.Helper()
	ms := batch(text)
	n, err := tryBatch(t.Context(), h, ms)
	if n != wantN || !errors.Is(err, wantErr) {
		t.Errorf("the batch %q returned %d, %v; want %d, %v", text, n, err, wantN, wantErr)
	}
	wantEqual(t, "the caller's slice", fmt.Sprint(ms), fmt.Sprint(batch(text)))
}

func TestBatchPositions(t *testing.T) {
	for _, c := range []struct {
		batch, gets string
		n           int
		err         error
		want        int
		fails       bool
		remembered  string
	}{
		{"dup a b", "a b", 1, errBoom, 2, true, "a"},
		{"a dup b", "a b", 1, errBoom, 2, true, "a"},
		{"a a b", "a b", 0, errBoom, 0, true, ""},
		{"a a b", "a b", 1, errBoom, 2, true, "a"},
		{"a dup b b", "a b", 2, nil, 4, false, "ab"},
		{"dup dup", "", 0, nil, 2, false, ""},
		{"", "", 0, nil, 0, false, ""},
		{"- a -", " a ", 3, nil, 3, false, "a"},
		{"a b", "a b", 1, nil, 1, true, "a"},
		{"a b", "a b", 2, errBoom, 0, true, ""},
		{"dup a", "a", 1, errBoom, 1, true, ""},
		{"a b", "a b", 7, nil, 0, true, ""},
		{"a b", "a b", -1, errBoom, 0, true, ""},
	} {
		t.Run(fmt.Sprint(c.batch, "/", c.n, "/", c.err), func(t *testing.T) {
			eachStore(t, func(t *testing.T, store idempotency.Store) {
				wantIs(t, store.Remember(t.Context(), "dup"), nil)
				var got calls
				g := guard{Store: store, Wait: -1}
				n, err := g.WrapBatch(func(ctx context.Context, ms []envelope) (int, error) {
					_, _ = got.handle(ctx, ms)
					return c.n, c.err
				})(t.Context(), batch(c.batch))
				if n != c.want || (err != nil) != c.fails || c.err != nil && !errors.Is(err, c.err) {
					t.Errorf("returned %d, %v", n, err)
				}
				wantEqual(t, "the handler got", got.String(), c.gets)
				for _, id := range []string{"a", "b"} {
					wantEqual(t, id+" is remembered", seen(t, store, id), strings.Contains(c.remembered, id))
					wantResults(t, g.Wrap(succeed), id, nil) // no claim is left
				}
			})
		})
	}
}

func TestBatchHoldsNoClaimWhileItWaits(t *testing.T) {
	eachCountingStore(t, func(t *testing.T, store idempotency.Store) {
		results := make(chan error)
		owner := start(t.Context(), idempotency.Wrap(store, gated(results)), "b")
		var got calls
		var wg sync.WaitGroup
		wg.Go(func() { wantBatch(t, guard{Store: store}.WrapBatch(got.handle), "a b c d", 4, nil) })
		synctest.Wait()
		wantEqual(t, "a is done", seen(t, store, "a"), true)
		wantResults(t, guard{Store: store, Wait: -1}.Wrap(succeed), "c", nil)
		results <- errBoom
		wantIs(t, <-owner, errBoom)
		wg.Wait()
		wantEqual(t, "calls", got.String(), "a | b | d")
	})
}

func TestBatchHooksRunInOrder(t *testing.T) {
	eachCountingStore(t, func(t *testing.T, store idempotency.Store) {
		var got calls
		var j journal
		g := guard{Store: store, RequireKey: true, Observe: j.observe, Fingerprint: func(m envelope) string { return m.Job }}
		h := g.WrapBatch(got.handle)
		wantBatch(t, h, "a=x a=x a=y b", 2, idempotency.ErrIDReused)
		wantBatch(t, h, "b - c", 1, idempotency.ErrNoKey)
		g.OnDuplicate = (&script{results: []error{nil, errBoom}}).handle
		wantBatch(t, g.WrapBatch(got.handle), "c c d a e", 3, errBoom)
		wantEqual(t, "calls", got.String(), "a | b | c | d")
		wantEqual(t, "events", j.String(), "a ran 1, a skipped 0, a refused 0, b deferred 0, "+
			"b ran 1,  refused 0, c deferred 0, c ran 1, c skipped 0, d ran 1, a refused 0, e deferred 0")
	})
}

func TestBatchChargesOnlyTheFailure(t *testing.T) {
	eachCountingStore(t, func(t *testing.T, store idempotency.Store) {
		var got calls
		var j journal
		var box letterbox
		h := guard{Store: store, MaxAttempts: 2, DeadLetter: box.take, Observe: j.observe}.WrapBatch(got.handle)
		wantBatch(t, h, "a bad b", 1, errBoom)
		wantBatch(t, h, "bad b b", 3, nil)
		wantEqual(t, "calls", got.String(), "a bad b | bad | b")
		wantEqual(t, "events", j.String(), "a ran 1, bad failed 1, b deferred 0, bad dead_lettered 2, b ran 1, b skipped 0")
	})
}

func TestPoisonDoesNotCondemnItsNeighbours(t *testing.T) {
	eachCountingStore(t, func(t *testing.T, store idempotency.Store) {
		var got calls
		var box letterbox
		h := guard{Store: store, MaxAttempts: 1, DeadLetter: box.take}.WrapBatch(got.handle)
		wantBatch(t, h, "a poison b", 0, errPanic)
		wantBatch(t, h, "a poison b c d", 5, nil)
		wantEqual(t, "calls", got.String(), "a poison b | a | poison | b | c d")
		wantEqual(t, "dead letters", len(box.causes), 1)
	})
}

func TestBatchAsksAPlainStoreOnce(t *testing.T) {
	store := &plainStore{}
	h := guard{Store: store, OnDuplicate: succeed}.WrapBatch(new(calls).handle)
	wantBatch(t, h, "a b", 2, nil)
	wantBatch(t, h, "c a d b", 4, nil)
	store.seenErr = errBoom
	wantBatch(t, h, "- e f", 1, idempotency.ErrUnavailable)
	wantEqual(t, "calls of Seen", store.seens.Load(), 7)
	wantEqual(t, "calls of Remember", store.remembers.Load(), 4)
}

func TestSplitBatchIsLinear(t *testing.T) {
	store, ms := &flakyClaimer{}, traffic(10_000)
	n, err := guard{Store: store, OnDuplicate: succeed}.WrapBatch(new(calls).handle)(t.Context(), ms)
	if n != len(ms) || err != nil || store.claimed.Load() > 2*int64(len(ms)) {
		t.Errorf("returned %d, %v after %d claims", n, err, store.claimed.Load())
	}
}

// Each message's Attempts is its position in its batch.
func TestOverlappingBatches(t *testing.T) {
	for seed := range uint64(30) {
		eachStore(t, func(t *testing.T, store idempotency.Store) {
			var mu sync.Mutex
			r := rand.New(rand.NewPCG(seed, 0))
			random := func(n int) int { mu.Lock(); defer mu.Unlock(); return r.IntN(n) }
			succeeded, sent, observed := map[string]bool{}, 0, 0
			type lastKey struct{}

			g := guard{Store: store, Wait: time.Hour}
			g.Observe = func(context.Context, idempotency.Event) { mu.Lock(); observed++; mu.Unlock() }
			if seed%3 == 1 {
				g.OnDuplicate = succeed
			}
			if flaky, ok := store.(*flakyClaimer); ok && seed%2 == 1 {
				flaky.lose = func() bool { return random(8) == 0 }
			}
			h := g.WrapBatch(func(ctx context.Context, ms []envelope) (n int, err error) {
				time.Sleep(time.Duration(random(5)) * time.Millisecond)
				switch n = len(ms); random(6) {
				case 0:
					panic(errPanic)
				case 1, 2:
					n, err = random(n), errBoom
				}
				mu.Lock()
				defer mu.Unlock()
				last := ctx.Value(lastKey{}).(*int)
				for _, m := range ms[:n] {
					if succeeded[m.Meta.ID] || m.Attempts <= *last {
						t.Errorf("seed %d: %s ran twice, or out of order", seed, m.Meta.ID)
					}
					succeeded[m.Meta.ID], *last = true, m.Attempts
				}
				return n, err
			})

			var wg sync.WaitGroup
			for range 6 {
				wg.Go(func() {
					for round := range 12 {
						ms := make([]envelope, 1+random(50))
						for i := range ms {
							ms[i] = envelope{Meta: meta{ID: fmt.Sprint(round*20 + random(60))}, Attempts: i + 1}
						}
						ctx := context.WithValue(t.Context(), lastKey{}, new(int))
						for len(ms) > 0 {
							n, err := tryBatch(ctx, h, ms)
							if (err == nil) != (n == len(ms)) || err != nil && !errors.Is(err, errBoom) && !errors.Is(err, errPanic) {
								t.Errorf("seed %d: %d of %d finished, with %v", seed, n, len(ms), err)
								return
							}
							mu.Lock()
							for _, m := range ms[:n] {
								if !succeeded[m.Meta.ID] {
									t.Errorf("seed %d: %s was acked without a run", seed, m.Meta.ID)
								}
							}
							sent, ms = sent+len(ms), ms[n:]
							mu.Unlock()
						}
					}
				})
			}
			wg.Wait()
			time.Sleep(time.Minute) // for releases still being retried
			wantEqual(t, "events", observed, sent)
		})
	}
}

func TestMissedDeadlineEndsTheBatch(t *testing.T) {
	eachCountingStore(t, func(t *testing.T, store idempotency.Store) {
		var box letterbox
		h := guard{Store: store, MaxAttempts: 1, DeadLetter: box.take}.WrapBatch(func(ctx context.Context, ms []envelope) (int, error) {
			return 0, untilCancelled(ctx, ms[0])
		})
		for parked := range 2 { // the first time, it is not known which message is slow
			ctx, cancel := context.WithTimeout(t.Context(), time.Second)
			n, err := h(ctx, batch("slow b c"))
			cancel()
			wantIs(t, err, context.DeadlineExceeded)
			wantEqual(t, "finished", n, parked)
			wantEqual(t, "dead letters", len(box.causes), parked)
		}
	})
}

func TestFailedFlushRecordsNothing(t *testing.T) {
	eachStore(t, func(t *testing.T, store idempotency.Store) {
		var got calls
		commit := script{results: []error{errBoom}}
		h := guard{Store: store}.WrapBatch(func(ctx context.Context, ms []envelope) (int, error) {
			_, _ = got.handle(ctx, ms)
			return len(ms), commit.handle(ctx, envelope{})
		})
		wantBatch(t, h, "a b c", 0, errBoom)
		wantBatch(t, h, "a b c", 3, nil)
		wantEqual(t, "handled", strings.ReplaceAll(got.String(), " |", ""), "a b c a b c")
	})
}

// The consumer redelivers what is not finished, and parks a message itself after a
// permanent error.
func TestAllOrNothingBatchGivesUpOnlyTheCulprit(t *testing.T) {
	for _, c := range []struct {
		cause       error
		maxAttempts int
	}{{errBoom, 1}, {errBoom, 2}, {errBoom, 3}, {errHopeless, 0}, {errHopeless, 3}} {
		for _, mode := range []string{"0", "0 with DeadLetter", "length", "length with DeadLetter"} {
			on := eachCountingStore
			if c.maxAttempts == 0 {
				on = eachStore
			}
			t.Run(fmt.Sprint(c.cause, "/", c.maxAttempts, "/returns ", mode), func(t *testing.T) {
				on(t, func(t *testing.T, store idempotency.Store) {
					var parked, committed []envelope
					g := guard{Store: store, MaxAttempts: c.maxAttempts}
					if strings.HasSuffix(mode, "DeadLetter") {
						g.DeadLetter = func(_ context.Context, m envelope, _ error) error { parked = append(parked, m); return nil }
					}
					h := g.WrapBatch(func(_ context.Context, ms []envelope) (int, error) {
						if !slices.ContainsFunc(ms, func(m envelope) bool { return m.Meta.ID == "bad" }) {
							committed = append(committed, ms...)
							return len(ms), nil
						} else if mode[0] == '0' {
							return 0, c.cause
						}
						return len(ms), c.cause
					})
					for ms, deliveries := batch("a b c d e f g bad i j"), 0; len(ms) > 0 && deliveries < 50; deliveries++ {
						n, err := h(t.Context(), ms)
						if ms = ms[n:]; idempotency.Permanent(err) {
							parked, ms = append(parked, ms[0]), ms[1:]
						}
					}
					wantEqual(t, "parked", fmt.Sprint(parked), fmt.Sprint(batch("bad")))
					wantEqual(t, "committed", fmt.Sprint(committed), fmt.Sprint(batch("a b c d e f g i j")))
				})
			})
		}
	}
}

// Each seed picks hooks, duplicates and failures, and delivers one batch several times.
func TestBatchClaimsAMessageAtMostTwice(t *testing.T) {
	for seed := range uint64(64) {
		onClaimer(t, func(t *testing.T, store *flakyClaimer) {
			r, ms := rand.New(rand.NewPCG(seed, 0)), traffic(500)
			g := guard{Store: store, MaxAttempts: r.IntN(4)}
			if seed&2 != 0 {
				g.OnDuplicate = succeed
			}
			if seed&4 != 0 {
				g.DeadLetter = new(letterbox).take
			}
			for _, m := range ms {
				if seed&8 != 0 && r.IntN(3) == 0 {
					wantIs(t, store.Remember(t.Context(), m.Meta.ID), nil)
				}
			}
			panics := seed&16 != 0
			c := literals(func(context.Context, envelope) error {
				if panics {
					panics = false
					panic(errPanic)
				} else if seed&32 != 0 && r.IntN(20) == 0 {
					return []error{errBoom, errHopeless, errOutage}[r.IntN(3)]
				}
				return nil
			})
			inOrder, each := g.WrapBatch(c.batch), g.WrapEach(c.each)
			for delivery := range 3 {
				store.claimed.Store(0)
				if seed&1 == 0 {
					_, _ = tryBatch(t.Context(), inOrder, ms)
				} else {
					panicOf(func() { each(t.Context(), ms) })
				}
				if claims := store.claimed.Load(); claims == 0 || claims > 2*int64(len(ms)) {
					t.Errorf("seed %d: delivery %d sent %d claims for %d messages", seed, delivery+1, claims, len(ms))
				}
			}
		})
	}
}
