package idempotency_test

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"runtime"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"

	"github.com/idempotency/idempotency"
)

// envelope and handler have the shape that queue runtimes give them.
type envelope struct {
	Job      string
	TraceID  string
	Data     json.RawMessage
	Meta     meta
	Attempts int
}

type meta struct{ ID, Queue string }

type handler func(context.Context, envelope) error

type guard = idempotency.Guard[envelope]

var (
	succeed handler = func(context.Context, envelope) error { return nil }
	errBoom         = errors.New("boom")
)

func message(id string) envelope { return envelope{Meta: meta{ID: id}} }

func deliverAll(t testing.TB, h handler, ms []envelope) {
	ctx := context.Background()
	for i := range ms {
		if err := h(ctx, ms[i]); err != nil {
			t.Error(err)
		}
	}
}

func forgetAll(t testing.TB, store idempotency.Store, ms []envelope) {
	for _, m := range ms {
		if err := store.Forget(context.Background(), m.Meta.ID); err != nil {
			t.Error(err)
		}
	}
}

func heapStats() (stats runtime.MemStats) {
	runtime.GC()
	runtime.GC()
	runtime.ReadMemStats(&stats)
	return stats
}

func heapBytes() int64 { return int64(heapStats().HeapAlloc) }

// plainStore embeds the in-memory store, which makes it a Store like any other.
type plainStore struct {
	idempotency.InMemoryStore
	seenErr, rememberErr error
	seens, remembers     atomic.Int32
}

func (s *plainStore) Seen(ctx context.Context, id string) (bool, error) {
	s.seens.Add(1)
	seen, _ := s.InMemoryStore.Seen(ctx, id)
	return seen, s.seenErr
}

func (s *plainStore) Remember(ctx context.Context, id string) error {
	s.remembers.Add(1)
	if err := cmp.Or(ctx.Err(), s.rememberErr); err != nil {
		return err
	}
	return s.InMemoryStore.Remember(ctx, id)
}

var storeKinds = []struct {
	name string
	make func() idempotency.Store
}{
	{"memory", func() idempotency.Store { return idempotency.NewInMemoryStore() }},
	{"claimer", func() idempotency.Store { return &flakyClaimer{} }},
	{"plain", func() idempotency.Store { return &plainStore{} }},
}

// eachStore runs a test on a fake clock, on each kind of store.
func eachStore(t *testing.T, test func(*testing.T, idempotency.Store)) { onKinds(t, 3, test) }

// eachCountingStore leaves out the kind that keeps no counts or fingerprints.
func eachCountingStore(t *testing.T, test func(*testing.T, idempotency.Store)) { onKinds(t, 2, test) }

func onKinds(t *testing.T, n int, test func(*testing.T, idempotency.Store)) {
	for _, kind := range storeKinds[:n] {
		t.Run(kind.name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) { test(t, kind.make()) })
		})
	}
}

// A script is a handler that returns its results in turn, and then nil.
type script struct {
	results []error
	runs    int
}

var errPanic = errors.New("a result that makes the script panic")

func (s *script) handle(context.Context, envelope) error {
	if s.runs++; s.runs > len(s.results) {
		return nil
	}
	err := s.results[s.runs-1]
	if errors.Is(err, errPanic) {
		panic(err)
	}
	return err
}

// try delivers m, and returns a panic's value as the error.
func try(ctx context.Context, h handler, m envelope) (err error) {
	defer func() {
		if p := recover(); p != nil {
			err = p.(error)
		}
	}()
	return h(ctx, m)
}

// wantResults delivers a message once for each wanted result.
func wantResults(t *testing.T, h handler, id string, want ...error) {
	t.Helper()
	for i, w := range want {
		if err := try(t.Context(), h, message(id)); !errors.Is(err, w) {
			t.Fatalf("delivery %d of %q returned %v, want %v", i+1, id, err, w)
		}
	}
}

func wantEqual[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %v, want %v", what, got, want)
	}
}

func wantIs(t *testing.T, err error, targets ...error) {
	t.Helper()
	for _, target := range targets {
		if !errors.Is(err, target) {
			t.Errorf("got the error %v, want %v", err, target)
		}
	}
}

func seen(t *testing.T, store idempotency.Store, id string) bool {
	t.Helper()
	ok, err := store.Seen(context.Background(), id)
	wantIs(t, err, nil)
	return ok
}

// start delivers in the background, and returns once that can go no further.
func start(ctx context.Context, h handler, id string) <-chan error {
	result := make(chan error, 1)
	go func() { result <- try(ctx, h, message(id)) }()
	synctest.Wait()
	return result
}

// gated is a handler whose every run waits to be sent its result.
func gated(results <-chan error) handler {
	return func(context.Context, envelope) error { return <-results }
}

// A journal keeps events as text: key, outcome and attempt.
type journal struct {
	lines []string
	last  idempotency.Event
}

func (j *journal) observe(_ context.Context, e idempotency.Event) {
	j.lines, j.last = append(j.lines, fmt.Sprint(e.Key, " ", e.Outcome, " ", e.Attempt)), e
}

func (j *journal) String() string { return strings.Join(j.lines, ", ") }

// A consumer is one job in the form that each wrapper takes.
type consumer struct {
	one   handler
	batch batchHandler
	each  eachHandler
}

// literals returns h as a consumer of function literals.
func literals(h handler) consumer {
	return consumer{
		func(ctx context.Context, m envelope) error { return h(ctx, m) },
		func(ctx context.Context, ms []envelope) (int, error) { return inOrder(ctx, h, ms) },
		func(ctx context.Context, ms []envelope) []error { return oneByOne(ctx, h, ms) },
	}
}

func inOrder(ctx context.Context, h handler, ms []envelope) (int, error) {
	for i, m := range ms {
		if err := h(ctx, m); err != nil {
			return i, err
		}
	}
	return len(ms), nil
}

func oneByOne(ctx context.Context, h handler, ms []envelope) (results []error) {
	for _, m := range ms {
		results = append(results, h(ctx, m))
	}
	return results
}

// A wrapping uses one of the wrappers, and gives it a message at a time.
type wrapping func(guard, consumer) handler

func (w wrapping) around(g guard, h handler) handler { return w(g, literals(h)) }

var wrappings = []struct {
	name string
	wrap wrapping
}{
	{"Wrap", func(g guard, c consumer) handler { return g.Wrap(c.one) }},
	{"WrapBatch", func(g guard, c consumer) handler {
		h := g.WrapBatch(c.batch)
		return func(ctx context.Context, m envelope) error {
			n, err := h(ctx, []envelope{m})
			if (n == 1) != (err == nil) {
				panic(fmt.Errorf("a batch of one returned %d, %w", n, err))
			}
			return err
		}
	}},
	{"WrapEach", func(g guard, c consumer) handler {
		h := g.WrapEach(c.each)
		return func(ctx context.Context, m envelope) error { return h(ctx, []envelope{m})[0] }
	}},
}

// eachWrapper runs a test with each wrapper, on the stores that on provides.
func eachWrapper[S any](t *testing.T, on func(*testing.T, func(*testing.T, S)), test func(*testing.T, S, wrapping)) {
	for _, w := range wrappings {
		t.Run(w.name, func(t *testing.T) {
			on(t, func(t *testing.T, store S) { test(t, store, w.wrap) })
		})
	}
}

func wantText(t *testing.T, got any, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(fmt.Sprint(got), part) {
			t.Errorf("got %q, want it to have %q", fmt.Sprint(got), part)
		}
	}
}

// panicOf returns the value that f panics with, or nil.
func panicOf(f func()) (p any) {
	defer func() { p = recover() }()
	f()
	return nil
}
