package idempotency_test

import (
	"cmp"
	"context"
	"fmt"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/model"
)

// A shop has two consumers, each a named method for every wrapper.
type shop struct {
	charges script
	during  func() // is called by charge, if it is set
	emails  atomic.Int32
}

func (s *shop) charge(ctx context.Context, m envelope) error {
	if s.during != nil {
		s.during()
	}
	return s.charges.handle(ctx, m)
}

func (s *shop) email(context.Context, envelope) error { s.emails.Add(1); return nil }

func (s *shop) chargeBatch(ctx context.Context, ms []envelope) (int, error) {
	return inOrder(ctx, s.charge, ms)
}

func (s *shop) emailBatch(ctx context.Context, ms []envelope) (int, error) {
	return inOrder(ctx, s.email, ms)
}

func (s *shop) chargeEach(ctx context.Context, ms []envelope) []error {
	return oneByOne(ctx, s.charge, ms)
}

func (s *shop) emailEach(ctx context.Context, ms []envelope) []error {
	return oneByOne(ctx, s.email, ms)
}

func (s *shop) charging() consumer { return consumer{s.charge, s.chargeBatch, s.chargeEach} }
func (s *shop) emailing() consumer { return consumer{s.email, s.emailBatch, s.emailEach} }

func wantSharingError(t *testing.T, err error) {
	t.Helper()
	wantText(t, err, "(*shop).charge", "(*shop).email", "own store or namespace", "function literal")
	wantEqual(t, "permanent", idempotency.Permanent(err), false)
}

func TestTwoConsumersOnOneStoreAckNothingUnhandled(t *testing.T) {
	eachWrapper(t, eachStore, func(t *testing.T, store idempotency.Store, wrap wrapping) {
		var s shop
		charge, email := wrap(guard{Store: store}, s.charging()), wrap(guard{Store: store}, s.emailing())
		for _, m := range traffic(100) {
			if err := charge(t.Context(), m); err != nil {
				wantSharingError(t, err) // a copy
			}
			wantSharingError(t, email(t.Context(), m))
		}
		wantEqual(t, "charges", s.charges.runs, 90)

		// From now on no duplicate is trusted, even by a handler that is wrapped anew.
		wantResults(t, email, "new", nil)
		wantEqual(t, "emails", s.emails.Load(), 1)
		var j journal
		wantSharingError(t, wrap(guard{Store: store, Observe: j.observe}, s.emailing())(t.Context(), message("new")))
		wantEqual(t, "events", j.String(), "new refused 0")
	})
}

func TestSecondConsumerIsCaughtAfterWaitingForTheFirst(t *testing.T) {
	eachWrapper(t, eachCountingStore, func(t *testing.T, store idempotency.Store, wrap wrapping) {
		var s shop
		var second <-chan error
		email := wrap(guard{Store: store}, s.emailing())
		s.during = func() { second = start(t.Context(), email, "a") }
		wantResults(t, wrap(guard{Store: store}, s.charging()), "a", nil)
		wantSharingError(t, <-second)
	})
}

func TestSecondConsumerIsCaughtFarBehindTheFirst(t *testing.T) {
	var s shop
	store, ms := idempotency.NewInMemoryStore(), traffic(20_000)
	charge, email := idempotency.Wrap(store, s.charge), idempotency.Wrap(store, s.email)
	deliverAll(t, charge, ms)
	wantSharingError(t, email(t.Context(), ms[0]))
}

func TestSecondConsumerIsCaughtInsideABatch(t *testing.T) {
	eachStore(t, func(t *testing.T, store idempotency.Store) {
		var s shop
		g := guard{Store: store}
		charge, email := g.WrapBatch(s.chargeBatch), g.WrapBatch(s.emailBatch)
		wantBatch(t, charge, "b", 1, nil)
		n, err := email(t.Context(), batch("a b c"))
		wantEqual(t, "finished", n, 1)
		wantSharingError(t, err)

		chargeEach, emailEach := g.WrapEach(s.chargeEach), g.WrapEach(s.emailEach)
		wantEach(t, chargeEach, "y", nil)
		results := emailEach(t.Context(), batch("x y z"))
		wantIs(t, cmp.Or(results[0], results[2]), nil)
		wantSharingError(t, results[1])
		wantEqual(t, "emails", s.emails.Load(), 3)
	})
}

func TestOnDuplicateDecidesForTwoConsumers(t *testing.T) {
	eachWrapper(t, eachStore, func(t *testing.T, store idempotency.Store, wrap wrapping) {
		var s shop
		charge := wrap(guard{Store: store}, s.charging())
		email := wrap(guard{Store: store, OnDuplicate: (&script{results: []error{errBoom}}).handle}, s.emailing())
		wantResults(t, charge, "a", nil)
		wantResults(t, email, "a", errBoom, nil)
	})
}

func TestOneConsumerMayHaveTwoEntryPoints(t *testing.T) {
	for name, pair := range map[string]func(*shop) (first, second consumer){
		"replicas":             func(s *shop) (_, _ consumer) { return s.charging(), new(shop).charging() },
		"literals":             func(s *shop) (_, _ consumer) { return literals(s.charge), literals(s.email) },
		"a name and a literal": func(s *shop) (_, _ consumer) { return s.charging(), literals(s.email) },
	} {
		t.Run(name, func(t *testing.T) {
			eachWrapper(t, eachStore, func(t *testing.T, store idempotency.Store, wrap wrapping) {
				var s shop
				a, b := pair(&s)
				first, second := wrap(guard{Store: store}, a), wrap(guard{Store: store}, b)
				for _, h := range []handler{first, second, first} {
					wantResults(t, h, "a", nil)
				}
				wantEqual(t, "runs", s.charges.runs+int(s.emails.Load()), 1)
			})
		})
	}
}

// logged is small enough to be inlined, and each copy of its literal then has a
// name that depends on where it is called.
func logged(h handler) handler {
	return func(ctx context.Context, m envelope) error { return h(ctx, m) }
}

func TestLiteralsAreExemptWhereverTheyAreMade(t *testing.T) {
	var s shop
	handlers := []handler{succeed, logged(s.charge), logged(s.email)}
	for range strings.SplitSeq("once", ",") {
		handlers = append(handlers, logged(s.email), func(context.Context, envelope) error { return nil })
	}
	eachStore(t, func(t *testing.T, store idempotency.Store) {
		named := idempotency.Wrap(store, s.charge)
		for i, h := range append(handlers, logged(s.charge), logged(s.email)) {
			literal := idempotency.Wrap(store, h)
			wantResults(t, named, fmt.Sprint(i), nil)
			wantResults(t, literal, fmt.Sprint(i), nil)
		}
	})
}

func TestOneConsumerMayUseEveryWrapper(t *testing.T) {
	eachStore(t, func(t *testing.T, store idempotency.Store) {
		var s shop
		var handlers []handler
		for _, w := range wrappings {
			handlers = append(handlers, w.wrap(guard{Store: store}, s.charging()))
		}
		for _, h := range handlers {
			wantResults(t, h, "a", nil)
		}
		wantEqual(t, "charges", s.charges.runs, 1)
	})
}

func TestConsumersWithAStoreEachBothRun(t *testing.T) {
	var s shop
	var stores [2]idempotency.InMemoryStore // in one allocation
	charge, email := idempotency.Wrap(&stores[0], s.charge), idempotency.Wrap(&stores[1], s.email)
	wantResults(t, charge, "a", nil, nil)
	wantResults(t, email, "a", nil, nil)
	wantEqual(t, "runs", s.charges.runs+int(s.emails.Load()), 2)
}

func TestHandlersOfDifferentMessagesShareAStore(t *testing.T) {
	eachStore(t, func(t *testing.T, store idempotency.Store) {
		var s shop
		var wg sync.WaitGroup
		each := 100
		if _, quick := store.(*idempotency.InMemoryStore); quick {
			each = 6000 // more in all than the check can remember
		}
		for i, h := range []handler{idempotency.Wrap(store, s.charge), idempotency.Wrap(store, s.email)} {
			wg.Go(func() {
				for n := range each {
					deliverAll(t, h, batch(fmt.Sprintf("%d/%d %d/%d", i, n, i, n/2)))
				}
			})
		}
		wg.Wait()
		wantEqual(t, "runs", s.charges.runs+int(s.emails.Load()), 2*each)
	})
}

func TestOnlyASuccessMakesAnIDAConsumersOwn(t *testing.T) {
	eachWrapper(t, eachStore, func(t *testing.T, store idempotency.Store, wrap wrapping) {
		failures := []error{errBoom, errPanic, idempotency.ErrTransient}
		s := shop{charges: script{results: append(failures, idempotency.ErrPoison)}}
		charge := wrap(guard{Store: store, DeadLetter: new(letterbox).take}, s.charging())
		email := wrap(guard{Store: store}, s.emailing())
		for i, result := range append(failures, nil) {
			id := fmt.Sprint(i)
			wantResults(t, charge, id, result)
			wantIs(t, store.Remember(t.Context(), id), nil) // as another process would
			wantResults(t, email, id, nil)
		}
		wantResults(t, charge, "", nil)
		wantResults(t, email, "", nil)

		wantResults(t, charge, "forgotten", nil)
		wantIs(t, store.Forget(t.Context(), "forgotten"), nil)
		wantResults(t, email, "forgotten", nil, nil)
	})
}

type uncomparable struct {
	idempotency.Store
	_ []string
}

var globalStore idempotency.InMemoryStore

func TestStoresOfAnyTypeCanBeWatched(t *testing.T) {
	var s shop
	defer globalStore.Purge()
	for _, store := range []idempotency.Store{metered{idempotency.NewInMemoryStore()}, &globalStore} {
		charge, email := idempotency.Wrap(store, s.charge), idempotency.Wrap(store, s.email)
		runtime.GC()
		wantResults(t, charge, "a", nil)
		wantSharingError(t, email(t.Context(), message("a")))
	}
	wantResults(t, idempotency.Wrap(uncomparable{Store: idempotency.NewInMemoryStore()}, s.charge), "a", nil, nil)
}

func TestConsumersWrappedPerMessageAreCaught(t *testing.T) {
	var s shop
	store := idempotency.NewInMemoryStore()
	wantResults(t, idempotency.Wrap(store, s.email), "first", nil)
	wantResults(t, idempotency.Wrap(store, s.charge), "a", nil)
	heapBytes() // collects the wrapped handlers
	wantSharingError(t, idempotency.Wrap(store, s.email)(t.Context(), message("a")))
}

// It counts objects, as the bytes of a table depend on how late the collector was.
func TestWrappingPerMessageLeaksNothing(t *testing.T) {
	const messages = 2000
	shared := idempotency.NewInMemoryStore()
	for name, store := range map[string]func() idempotency.Store{
		"one store":                  func() idempotency.Store { return shared },
		"a new store":                func() idempotency.Store { return new(model.Claimer) },
		"a store that is no pointer": func() idempotency.Store { return metered{new(plainStore)} },
	} {
		before := heapStats().HeapObjects
		for range messages {
			wantResults(t, idempotency.Wrap(store(), new(shop).charge), "", nil)
		}
		// Cleanups run in the background, and what they free takes another collection.
		for tries := 0; heapStats().HeapObjects > before+messages/4; tries++ {
			if time.Sleep(10 * time.Millisecond); tries == 500 {
				t.Fatalf("with %s, %d messages left %d objects", name, messages, heapStats().HeapObjects-before)
			}
		}
	}
	runtime.KeepAlive(shared)
}

type (
	metered    struct{ idempotency.Store }
	forwarding struct {
		idempotency.InMemoryStore
		next idempotency.Store
	}
	wrongClaim   struct{ idempotency.InMemoryStore }
	pointerClaim struct{ idempotency.Store }
)

func (*wrongClaim) Claim(context.Context, string) (bool, error)                       { return true, nil }
func (*pointerClaim) Claim(context.Context, []idempotency.Claim, time.Duration) error { return nil }

func TestDecoratorCannotHideClaims(t *testing.T) {
	const embed, signature = "embed that store as an idempotency.Claimer", "exactly as in idempotency.Claimer"
	shared := new(model.Claimer)
	for _, w := range wrappings {
		for _, c := range []struct {
			store idempotency.Store
			fix   string
		}{
			{metered{shared}, embed},
			{&metered{shared}, embed},
			{metered{&metered{shared}}, embed},
			{&forwarding{next: shared}, embed},
			{&wrongClaim{}, signature},
			{pointerClaim{idempotency.NewInMemoryStore()}, signature},
		} {
			wantText(t, panicOf(func() { w.wrap.around(guard{Store: c.store}, succeed) }), fmt.Sprintf("%T", c.store), c.fix)
		}
	}
}

func TestDecoratorOfAPlainStoreIsAPlainStore(t *testing.T) {
	inner, loop := &plainStore{}, &forwarding{}
	loop.next = loop
	for _, store := range []idempotency.Store{metered{inner}, metered{idempotency.NewInMemoryStore()}, &forwarding{}, loop} {
		var s script
		wantResults(t, idempotency.Wrap(store, s.handle), "a", nil, nil)
		wantEqual(t, "runs", s.runs, 1)
	}
	wantEqual(t, "calls of Seen", inner.seens.Load(), 2)
}

// claimsOnly has no Store methods that work.
type claimsOnly struct{ idempotency.Claimer }

func (claimsOnly) Seen(context.Context, string) (bool, error) { panic(errPanic) }
func (claimsOnly) Remember(context.Context, string) error     { panic(errPanic) }
func (claimsOnly) Forget(context.Context, string) error       { panic(errPanic) }

func TestDecoratedClaimerIsAskedOnlyAboutClaims(t *testing.T) {
	eachWrapper(t, onClaimer, func(t *testing.T, store *flakyClaimer, wrap wrapping) {
		results := make(chan error)
		g := guard{Store: claimsOnly{store}, Wait: -1}
		owner := start(t.Context(), wrap.around(g, gated(results)), "a")
		time.Sleep(time.Minute)
		other := wrap.around(g, gated(results))
		wantResults(t, other, "a", idempotency.ErrInFlight)
		results <- nil
		wantIs(t, <-owner, nil)
		wantResults(t, other, "a", nil)
		wantEqual(t, "seen", seen(t, store, "a"), true)
	})
}
