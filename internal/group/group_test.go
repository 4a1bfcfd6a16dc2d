package group

import (
	"context"
	"errors"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"
)

const (
	trip    = 5 * time.Millisecond
	overdue = time.Second
)

var errDown = errors.New("the store is down")

// A rig is a sender, and a store that answers each item with its negative after a trip.
type rig struct {
	*testing.T
	sender Sender[int]
	method Method[int]
	over   chan struct{} // closed at the end of the test

	// fault, if set, comes before the answer. Its error is the call's.
	fault func(ctx context.Context, items []int) error

	mu    sync.Mutex
	calls [][]int
}

// run fails if the test leaves a goroutine behind, as synctest does.
func run(t *testing.T, room int, test func(*rig)) {
	synctest.Test(t, func(t *testing.T) {
		r := &rig{T: t, over: make(chan struct{})}
		defer close(r.over)
		r.sender.Room, r.sender.Overdue, r.method.Send = func() int { return room }, overdue, r.serve
		r.want(r.start(t.Context(), 1), trip, true, nil) // from which the sender learns the latency
		r.calls = nil
		test(r)
		time.Sleep(trip) // for a call that nobody is waiting for
	})
}

func (r *rig) serve(ctx context.Context, items []int) error {
	r.mu.Lock()
	r.calls = append(r.calls, slices.Clone(items))
	r.mu.Unlock()
	if r.fault != nil {
		if err := r.fault(ctx, items); err != nil {
			return err
		}
	}
	time.Sleep(trip)
	for i := range items {
		items[i] = -items[i]
	}
	return nil
}

// hang makes the chosen calls ignore their context and never answer.
func (r *rig) hang(chosen func(ctx context.Context, items []int) bool) {
	r.fault = func(ctx context.Context, items []int) error {
		if !chosen(ctx, items) {
			return nil
		}
		<-r.over
		return errDown
	}
}

func ones(_ context.Context, items []int) bool { return items[0] == 1 }

type result struct {
	sent, items []int
	took        time.Duration
	settled     bool
	err         error
}

// start makes a request, and returns when it has gone as far as it can.
func (r *rig) start(ctx context.Context, items ...int) <-chan result {
	return r.begin(items, func(items []int) (bool, error) { return r.sender.Do(ctx, &r.method, items) })
}

func (r *rig) begin(items []int, do func([]int) (bool, error)) <-chan result {
	done, began := make(chan result, 1), time.Now()
	go func() {
		got := result{sent: items, items: slices.Clone(items)}
		got.settled, got.err = do(got.items)
		got.took = time.Since(began)
		done <- got
	}()
	synctest.Wait()
	return done
}

// want also checks that the request has its own answers or, after an error, none.
func (r *rig) want(done <-chan result, took time.Duration, settled bool, err error) {
	r.Helper()
	got := <-done
	if got.took != took || got.settled != settled || !errors.Is(got.err, err) {
		r.Errorf("request %v: took %v, settled %v, error %v; want %v, %v, %v", got.sent, got.took, got.settled, got.err, took, settled, err)
	}
	if !slices.EqualFunc(got.sent, got.items, func(sent, item int) bool { return err == nil && item == -sent || err != nil && item == sent }) {
		r.Errorf("request %v became %v, with the error %v", got.sent, got.items, got.err)
	}
}

func (r *rig) wantCalls(want ...[]int) {
	r.Helper()
	r.mu.Lock()
	defer r.mu.Unlock()
	if !slices.EqualFunc(r.calls, want, slices.Equal) {
		r.Errorf("the store got %v, want %v", r.calls, want)
	}
}

func TestRequestsGoAtOnceWhileThereIsRoomAndTheOverflowSharesACall(t *testing.T) {
	run(t, 2, func(r *rig) {
		ctx := r.Context()
		a, b, c, d := r.start(ctx, 1), r.start(ctx, 2), r.start(ctx, 3, 4), r.start(ctx, 5)
		r.want(a, trip, true, nil)
		r.want(b, trip, true, nil)
		r.want(c, 2*trip, true, nil)
		r.want(d, 2*trip, true, nil)
		r.wantCalls([]int{1}, []int{2}, []int{3, 4, 5})
	})
}

func TestACallHasAtMostMaxItemsOfOneMethod(t *testing.T) {
	run(t, 1, func(r *rig) {
		ctx, most, other := r.Context(), slices.Repeat([]int{2}, MaxItems-1), &Method[int]{Send: r.serve}
		for i, request := range []<-chan result{
			r.start(ctx, 1), r.start(ctx, most...), r.start(ctx, 3, 4),
			r.begin([]int{5}, func(items []int) (bool, error) { return r.sender.Do(ctx, other, items) }),
		} {
			r.want(request, time.Duration(i+1)*trip, true, nil)
		}
		r.wantCalls([]int{1}, most, []int{3, 4}, []int{5})
	})
}

func TestAFailedCallFailsAllItsCallersAndIsNotRepeated(t *testing.T) {
	run(t, 1, func(r *rig) {
		r.fault = func(_ context.Context, items []int) error {
			if len(items) > 1 {
				items[0] = 0
				return errDown
			}
			return nil
		}
		a, b, c := r.start(r.Context(), 1), r.start(r.Context(), 2), r.start(r.Context(), 3)
		r.want(a, trip, true, nil)
		r.want(b, trip, false, errDown)
		r.want(c, trip, false, errDown)
		r.wantCalls([]int{1}, []int{2, 3})
	})
}

func TestAnOverdueRequestIsSentAgainAndTheFirstAnswerCounts(t *testing.T) {
	type reply struct {
		after time.Duration
		err   error
	}
	for name, c := range map[string]struct {
		first, second reply
		took          time.Duration
		err           error
	}{
		"the second answers first": {reply{3 * overdue, nil}, reply{}, overdue + trip, nil},
		"the first answers first":  {reply{2 * overdue, nil}, reply{3 * overdue, nil}, 2*overdue + trip, nil},
		"the first fails":          {reply{2 * overdue, errDown}, reply{2 * overdue, nil}, 3*overdue + trip, nil},
		"the second fails":         {reply{2 * overdue, nil}, reply{0, errDown}, 2*overdue + trip, nil},
		"both fail":                {reply{2 * overdue, errDown}, reply{0, errDown}, 2 * overdue, errDown},
	} {
		t.Run(name, func(t *testing.T) {
			run(t, 1, func(r *rig) {
				r.fault = func(ctx context.Context, _ []int) error {
					reply := c.first
					if Resent(ctx) {
						reply = c.second
					}
					time.Sleep(reply.after)
					return reply.err
				}
				r.want(r.start(r.Context(), 1, 2), c.took, false, c.err)
				r.wantCalls([]int{1, 2}, []int{1, 2})
				time.Sleep(3 * overdue)
			})
		})
	}
}

func TestASlowStoreIsGivenMoreTime(t *testing.T) {
	run(t, 1, func(r *rig) {
		r.fault = func(context.Context, []int) error {
			time.Sleep(2 * overdue)
			return nil
		}
		r.want(r.start(r.Context(), 1), 2*overdue+trip, false, nil)
		r.want(r.start(r.Context(), 2), 2*overdue+trip, true, nil)
		r.wantCalls([]int{1}, []int{1}, []int{2})
		if got := r.sender.Timeout(); got != 24*overdue {
			r.Errorf("the timeout is %v, want %v", got, 24*overdue)
		}
	})
}

func TestAHungCallIsGivenUpAndBlocksNobody(t *testing.T) {
	for room, took := range map[int]time.Duration{2: trip, 1: overdue + trip} {
		run(t, room, func(r *rig) {
			r.hang(func(ctx context.Context, items []int) bool { return ones(ctx, items) && !Resent(ctx) })
			hung := r.start(r.Context(), 1)
			time.Sleep(2 * trip)
			r.want(r.start(r.Context(), 2), took, room > 1, nil)
			r.want(hung, overdue+trip, false, nil)
			time.Sleep(6 * overdue)
			r.want(r.start(r.Context(), 3), trip, true, nil)
		})
	}
}

func TestARequestThatIsNeverAnsweredFails(t *testing.T) {
	run(t, 1, func(r *rig) {
		r.hang(ones)
		r.want(r.start(r.Context(), 1), 7*overdue, false, context.DeadlineExceeded)
	})
}

func TestAStuckSingleRequestHoldsUpNoOther(t *testing.T) {
	run(t, 1, func(r *rig) {
		r.hang(ones)
		stuck := r.begin([]int{1}, func(items []int) (bool, error) { return false, r.sender.Single(r.Context(), &r.method, items) })
		r.want(r.start(r.Context(), 2), trip, true, nil)
		r.want(stuck, 6*overdue, false, context.DeadlineExceeded)
	})
}

func TestACallThatPanicsOrEndsItsGoroutineFailsAndBlocksNobody(t *testing.T) {
	for text, fault := range map[string]func(){"panicked: boom": func() { panic("boom") }, "ended its goroutine": runtime.Goexit} {
		run(t, 1, func(r *rig) {
			r.fault = func(ctx context.Context, items []int) error {
				if ones(ctx, items) {
					time.Sleep(trip)
					fault()
				}
				return nil
			}
			a, b := r.start(r.Context(), 1), r.start(r.Context(), 2)
			if err := (<-a).err; err == nil || !strings.Contains(err.Error(), text) {
				r.Errorf("got the error %v, want one with %q", err, text)
			}
			r.want(b, 2*trip, true, nil)
		})
	}
}

func TestACallerLeavesWhenItsContextEnds(t *testing.T) {
	run(t, 1, func(r *rig) {
		const slow = overdue / 4
		r.fault = func(ctx context.Context, _ []int) error {
			time.Sleep(slow - trip)
			return ctx.Err()
		}
		ctx, cancel := context.WithCancel(r.Context())
		sent, queued, staying := r.start(ctx, 1), r.start(ctx, 2), r.start(r.Context(), 3)
		time.Sleep(trip)
		cancel()
		r.want(sent, trip+leaveGrace, false, context.Canceled)
		r.want(queued, trip+leaveGrace, false, context.Canceled)
		r.want(staying, 2*slow, true, nil)
		r.wantCalls([]int{1}, []int{3})
	})
}

func TestACallerWhoseContextHasEndedTakesAnAnswerThatIsAboutToCome(t *testing.T) {
	run(t, 1, func(r *rig) {
		ctx, cancel := context.WithCancel(r.Context())
		request := r.start(ctx, 1)
		cancel()
		r.want(request, trip, true, nil)
	})
}
