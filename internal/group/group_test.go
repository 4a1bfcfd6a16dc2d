package group

import (
	"context"
	"errors"
	"runtime"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"
)

// An item is how long its trip takes; the answer is the size of the trip.
func newLane(heedContext bool) *Lane[time.Duration] {
	return &Lane[time.Duration]{Timeout: time.Minute, Send: func(ctx context.Context, items []time.Duration) error {
		if !heedContext {
			ctx = context.Background()
		}
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(items[0]):
		}
		for i := range items {
			items[i] = time.Duration(len(items))
		}
		return nil
	}}
}

func do(ctx context.Context, l *Lane[time.Duration], takes time.Duration) (size int, err error) {
	items := []time.Duration{takes}
	_, err = l.Do(ctx, items, true)
	return int(items[0]), err
}

func TestArrivalsJoinTheNextTrip(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l, sizes := newLane(true), make([]int, MaxItems+3)
		var wg sync.WaitGroup
		for i := range sizes {
			wg.Go(func() { sizes[i], _ = do(t.Context(), l, time.Second) })
			synctest.Wait()
		}
		if wg.Wait(); sizes[0] != 1 || sizes[1] != MaxItems || sizes[MaxItems+1] != 2 {
			t.Errorf("the trips had %d, %d and %d items", sizes[0], sizes[1], sizes[MaxItems+1])
		}
	})
}

// After a shared trip, a caller that went alone would hold up the crowd behind it.
func TestOnlyALoneCallerMakesItsOwnTrip(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var sent *int
		l := &Lane[int]{Timeout: time.Minute, Send: func(_ context.Context, items []int) error {
			sent = &items[0]
			time.Sleep(time.Millisecond)
			return nil
		}}
		own := func() bool {
			items := make([]int, 2)
			_, _ = l.Do(t.Context(), items, true)
			return sent == &items[0]
		}
		var wg sync.WaitGroup
		for range 3 {
			wg.Go(func() { _, _ = l.Do(t.Context(), []int{1}, true) })
			synctest.Wait()
		}
		wg.Wait()
		if afterShared, afterLone := own(), own(); afterShared || !afterLone {
			t.Errorf("made its own trip: %v after a shared one, %v after a lone one", afterShared, afterLone)
		}
	})
}

func TestOneCallerPassesUnlessThereIsACrowd(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l, spare := newLane(true), true
		l.Spare = func() bool { return spare }
		arrive := func(why string, want ...int) {
			t.Helper()
			var wg sync.WaitGroup
			sizes := make([]int, len(want))
			for i := range sizes {
				wg.Go(func() { sizes[i], _ = do(t.Context(), l, time.Second) })
				synctest.Wait()
			}
			if wg.Wait(); !slices.Equal(sizes, want) {
				t.Errorf("%s, callers were on trips of %v, want %v", why, sizes, want)
			}
		}
		arrive("at first", 1, 1, 5, 5, 5, 5, 5)
		arrive("after a crowd", 1, 2, 2)
		for range 5 {
			arrive("alone", 1)
		}
		arrive("after the crowd has gone", 1, 1, 1)
		spare = false
		arrive("with nothing to spare", 1, 2, 2)
	})
}

func TestCallerLeavesItsOwnTrip(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := newLane(true)
		_, _ = do(t.Context(), l, 0)
		ctx, cancel := context.WithCancel(t.Context())
		time.AfterFunc(time.Second, cancel)
		start := time.Now()
		if _, err := do(ctx, l, time.Hour); !errors.Is(err, context.Canceled) || time.Since(start) > 2*time.Second {
			t.Errorf("returned %v after %v", err, time.Since(start))
		}
	})
}

func TestOwnTripHasTheCallersDeadline(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var left time.Duration
		l := &Lane[int]{Timeout: time.Minute, quick: true, Send: func(ctx context.Context, _ []int) error {
			deadline, _ := ctx.Deadline()
			left = time.Until(deadline)
			return nil
		}}
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		if _, _ = l.Do(ctx, []int{1}, true); left != time.Second+leaveGrace {
			t.Errorf("a caller that may leave gave its trip %v", left)
		}
		if _, _ = l.Do(ctx, []int{1}, false); left < time.Minute {
			t.Errorf("a caller that must stay gave its trip %v", left)
		}
	})
}

func TestLaneOutlivesAHungOwnTrip(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := newLane(false)
		_, _ = do(t.Context(), l, 0)
		var wg sync.WaitGroup
		wg.Go(func() { _, _ = do(t.Context(), l, time.Hour) })
		synctest.Wait()
		start := time.Now()
		if size, err := do(t.Context(), l, 0); size != 1 || err != nil || time.Since(start) > 2*time.Minute {
			t.Errorf("returned %d, %v after %v", size, err, time.Since(start))
		}
		wg.Wait()
	})
}

// Trips share their shift's context, which must not end for one because of another.
func TestALeaverCancelsNoOtherTrip(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := newLane(true)
		_, _ = do(t.Context(), l, 0)
		ended, cancel := context.WithCancel(t.Context())
		cancel()
		if _, err := do(ended, l, time.Millisecond); err != nil {
			t.Errorf("an answer that was about to come gave way to %v", err)
		}
		if size, err := do(t.Context(), l, time.Second); size != 1 || err != nil {
			t.Errorf("the next trip returned %d, %v", size, err)
		}
	})
}

func TestEveryTripHasItsWholeTimeout(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := &Lane[time.Duration]{Timeout: time.Minute, Send: func(ctx context.Context, items []time.Duration) error {
			if deadline, _ := ctx.Deadline(); time.Until(deadline) < time.Minute || time.Until(deadline) > time.Minute+shiftLength {
				t.Errorf("a trip has %v", time.Until(deadline))
			}
			time.Sleep(items[0])
			return ctx.Err()
		}}
		for ms := range time.Duration(200) {
			if _, err := do(t.Context(), l, ms%70*time.Millisecond); err != nil {
				t.Error(err)
			}
		}
	})
}

func TestCallersThatComeStraightBackCatchTheNextTrip(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1)) // so that a yield lets them run
	synctest.Test(t, func(t *testing.T) {
		l := newLane(true)
		var wg sync.WaitGroup
		wg.Go(func() { _, _ = do(t.Context(), l, time.Second) })
		synctest.Wait()
		for range 20 {
			wg.Go(func() {
				_, _ = do(t.Context(), l, time.Second)
				_, _ = do(t.Context(), l, time.Second)
			})
		}
		time.Sleep(1500 * time.Millisecond)
		if size, _ := do(t.Context(), l, time.Second); size == 1 {
			t.Error("a caller that was waiting left alone")
		}
		wg.Wait()
	})
}
