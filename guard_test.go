package idempotency_test

import (
	"context"
	"errors"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/idempotency/idempotency"
)

func TestRequireKey(t *testing.T) {
	eachStore(t, func(t *testing.T, store idempotency.Store) {
		var s script
		h := guard{Store: store, RequireKey: true}.Wrap(s.handle)
		wantResults(t, h, "", idempotency.ErrNoKey)
		wantResults(t, h, "a", nil)
		wantEqual(t, "runs", s.runs, 1)
	})
}

func TestOnDuplicate(t *testing.T) {
	eachStore(t, func(t *testing.T, store idempotency.Store) {
		var j journal
		hook := &script{results: []error{errBoom, errPanic}}
		h := guard{Store: store, OnDuplicate: hook.handle, Observe: j.observe}.Wrap(succeed)
		wantResults(t, h, "a", nil, errBoom, errPanic, nil)
		wantEqual(t, "events", j.String(), "a ran 1, a refused 0, a refused 0, a skipped 0")
	})
}

func TestFingerprint(t *testing.T) {
	eachCountingStore(t, func(t *testing.T, store idempotency.Store) {
		s := &script{results: []error{errBoom}}
		h := guard{Store: store, Fingerprint: func(m envelope) string { return m.Job }}.Wrap(s.handle)
		long := strings.Repeat("x", 1000)
		for i, c := range []struct {
			id, content string
			want        error
		}{
			{"a", "failed content", errBoom}, {"a", "x", nil}, {"a", "x", nil}, {"a", "y", idempotency.ErrIDReused}, {"a", "", nil},
			{"b", "", nil}, {"b", "x", nil},
			{"c", long, nil}, {"c", long, nil}, {"c", long + "x", idempotency.ErrIDReused},
		} {
			if err := h(t.Context(), envelope{Job: c.content, Meta: meta{ID: c.id}}); !errors.Is(err, c.want) {
				t.Errorf("delivery %d returned %v, want %v", i, err, c.want)
			}
		}
		wantEqual(t, "runs", s.runs, 4)
	})
}

func TestExhaustedUntilForgotten(t *testing.T) {
	eachCountingStore(t, func(t *testing.T, store idempotency.Store) {
		var j journal
		s := &script{results: []error{errBoom, errPanic}}
		h := guard{Store: store, MaxAttempts: 2, Observe: j.observe}.Wrap(s.handle)
		wantResults(t, h, "a", errBoom, errPanic, idempotency.ErrExhausted, idempotency.ErrExhausted)
		wantIs(t, store.Forget(t.Context(), "a"), nil)
		wantResults(t, h, "a", nil)
		wantEqual(t, "events", j.String(), "a failed 1, a failed 2, a refused 0, a refused 0, a ran 1")
	})
}

// A letterbox is a DeadLetter hook with scripted results.
type letterbox struct {
	script
	causes []error
}

func (l *letterbox) take(ctx context.Context, m envelope, cause error) error {
	l.causes = append(l.causes, cause)
	return errors.Join(ctx.Err(), l.handle(ctx, m))
}

func TestDeadLetterThenRedrive(t *testing.T) {
	for _, last := range []error{errBoom, errPanic} {
		eachCountingStore(t, func(t *testing.T, store idempotency.Store) {
			var j journal
			var box letterbox
			s := &script{results: []error{errBoom, last, errBoom}}
			h := guard{Store: store, MaxAttempts: 2, DeadLetter: box.take, Observe: j.observe}.Wrap(s.handle)
			wantResults(t, h, "a", errBoom, nil)
			wantEqual(t, "seen", seen(t, store, "a"), false)
			wantEqual(t, "the cause is given", strings.Contains(box.causes[0].Error(), last.Error()), true)
			wantResults(t, h, "a", errBoom, nil)
			wantEqual(t, "events", j.String(), "a failed 1, a dead_lettered 2, a failed 1, a ran 2")
		})
	}
}

func TestFailedDeadLetterIsTriedAgain(t *testing.T) {
	errFull := errors.New("the dead-letter queue is full")
	for failure, want := range map[error]error{errBoom: errFull, errPanic: errPanic} {
		eachCountingStore(t, func(t *testing.T, store idempotency.Store) {
			box := letterbox{script: script{results: []error{errFull, errPanic, errFull}}}
			s := &script{results: []error{failure}}
			h := guard{Store: store, MaxAttempts: 1, DeadLetter: box.take}.Wrap(s.handle)
			wantResults(t, h, "a", want, errPanic)
			err := h(t.Context(), message("a"))
			wantEqual(t, "it tells consumers to stop", errors.Is(err, idempotency.ErrExhausted), false)
			wantIs(t, err, errFull)
			wantResults(t, h, "a", nil)
			wantIs(t, box.causes[3], idempotency.ErrExhausted)
			wantEqual(t, "runs", s.runs, 1)
		})
	}
}

func TestDeadLetterRunsUnderTheClaim(t *testing.T) {
	eachCountingStore(t, func(t *testing.T, store idempotency.Store) {
		results := make(chan error)
		h := guard{Store: store, MaxAttempts: 1, Wait: -1, DeadLetter: func(context.Context, envelope, error) error { return <-results }}.
			Wrap((&script{results: []error{errBoom}}).handle)
		owner := start(t.Context(), h, "a")
		time.Sleep(time.Minute)
		wantResults(t, h, "a", idempotency.ErrInFlight)
		results <- nil
		wantIs(t, <-owner, nil)
	})
}

func TestDeadlinesCountAndCancellationDoesNot(t *testing.T) {
	eachCountingStore(t, func(t *testing.T, store idempotency.Store) {
		var box letterbox
		h := guard{Store: store, MaxAttempts: 1, DeadLetter: box.take}.Wrap(func(ctx context.Context, _ envelope) error {
			<-ctx.Done()
			return ctx.Err()
		})
		ctx, cancel := context.WithCancel(t.Context())
		result := start(ctx, h, "a")
		cancel()
		wantIs(t, <-result, context.Canceled)
		wantEqual(t, "dead letters", len(box.causes), 0)

		ctx, cancel = context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		wantIs(t, h(ctx, message("a")), nil)
		wantIs(t, box.causes[0], context.DeadlineExceeded)
	})
}

func TestWaitingIsNotAnAttempt(t *testing.T) {
	eachCountingStore(t, func(t *testing.T, store idempotency.Store) {
		var j journal
		results := make(chan error, 1)
		h := guard{Store: store, MaxAttempts: 2, Wait: time.Second, Observe: j.observe}.Wrap(gated(results))
		owner := start(t.Context(), h, "a")
		wantResults(t, h, "a", idempotency.ErrInFlight, idempotency.ErrInFlight)
		results <- errBoom
		wantIs(t, <-owner, errBoom)
		results <- nil
		wantResults(t, h, "a", nil)
		wantEqual(t, "events", j.String(), "a in_flight 0, a in_flight 0, a failed 1, a ran 2")
	})
}

func TestCountsExpire(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store := &idempotency.InMemoryStore{TTL: time.Hour}
		h := guard{Store: store, MaxAttempts: 1}.Wrap((&script{results: []error{errBoom}}).handle)
		wantResults(t, h, "a", errBoom)
		wantEqual(t, "Len", store.Len(), 0)
		time.Sleep(59 * time.Minute)
		wantResults(t, h, "a", idempotency.ErrExhausted)
		time.Sleep(4 * time.Minute)
		wantResults(t, h, "a", nil)
	})
}

func TestCountsAreBounded(t *testing.T) {
	ms, store := traffic(200_000), &idempotency.InMemoryStore{MaxIDs: 100}
	h := guard{Store: store, MaxAttempts: 5}.Wrap(func(context.Context, envelope) error { return errBoom })
	wantIs(t, store.Remember(t.Context(), "done"), nil)
	before := heapBytes()
	for _, m := range ms {
		_ = h(t.Context(), m)
	}
	if grown := heapBytes() - before; grown > 512<<10 {
		t.Errorf("%d failures hold %d bytes", len(ms), grown)
	}
	wantEqual(t, "the done id is kept", seen(t, store, "done"), true)
}

func TestSettingsAreCopied(t *testing.T) {
	g := guard{Store: idempotency.NewInMemoryStore()}
	h := g.Wrap(succeed)
	g.RequireKey = true
	wantResults(t, h, "", nil)
	wantResults(t, g.Wrap(succeed), "", idempotency.ErrNoKey)
}

func TestPermanent(t *testing.T) {
	for err, want := range map[error]bool{
		idempotency.ErrNoKey: true, idempotency.ErrIDReused: true, errors.Join(errBoom, idempotency.ErrExhausted): true,
		idempotency.ErrInFlight: false, idempotency.ErrUnavailable: false, idempotency.ErrLeaseLost: false, errBoom: false, nil: false,
	} {
		if idempotency.Permanent(err) != want {
			t.Errorf("Permanent(%v) is not %v", err, want)
		}
	}
}
