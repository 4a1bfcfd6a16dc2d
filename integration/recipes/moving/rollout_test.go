package moving

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
	"testing"
	"time"
)

// A rollout is a queue that keeps delivering while one version replaces another.
type rollout struct {
	*testing.T
	sent   []Message
	recent []Message // those that may still be delivered again

	mu     sync.Mutex
	failed map[Message]bool
	runs   map[string]int // by OrderID, of handle
}

func newRollout(t *testing.T) *rollout {
	return &rollout{T: t, failed: map[Message]bool{}, runs: map[string]int{}}
}

var errPlanned = errors.New("planned failure")

// work lasts long enough for copies to meet, and fails half of the first runs.
func (r *rollout) work(m Message) error {
	time.Sleep(5 * time.Millisecond)
	r.mu.Lock()
	defer r.mu.Unlock()
	if !r.failed[m] && rand.IntN(2) == 0 {
		r.failed[m] = true
		return errPlanned
	}
	return nil
}

func (r *rollout) handle(_ context.Context, m Message) error {
	if err := r.work(m); err != nil {
		return err
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.runs[m.OrderID]++
	return nil
}

// serve delivers new messages and all recent ones, in copies that race. A copy that
// fails is delivered again, to any of the versions.
func (r *rollout) serve(versions ...Handler) {
	for range 30 {
		m := Message{ID: fmt.Sprint("message-", len(r.sent)), OrderID: fmt.Sprint("order-", len(r.sent))}
		r.sent, r.recent = append(r.sent, m), append(r.recent, m)
	}
	ctx, cancel := context.WithTimeout(r.Context(), time.Minute)
	defer cancel()
	var copies sync.WaitGroup
	for _, m := range r.recent {
		for range 3 {
			copies.Go(func() {
				for {
					if err := versions[rand.IntN(len(versions))](ctx, m); err == nil {
						return
					} else if ctx.Err() != nil {
						r.Errorf("%s was never acknowledged: %v", m.ID, err)
						return
					}
				}
			})
		}
	}
	copies.Wait()
}

// retire stops delivering the messages so far, until a replay.
func (r *rollout) retire() { r.recent = nil }

func (r *rollout) replay() { r.recent = append([]Message(nil), r.sent...) }

// during runs a job, such as an import, while a version serves.
func (r *rollout) during(version Handler, job func() error) {
	done := make(chan error)
	go func() { done <- job() }()
	r.serve(version)
	must(r, <-done)
}

func (r *rollout) wantEachOnce(runs map[string]int) {
	r.Helper()
	for _, m := range r.sent {
		if runs[m.OrderID] != 1 {
			r.Errorf("%s was applied %d times", m.OrderID, runs[m.OrderID])
		}
	}
}

func byID(m Message) string    { return m.ID }
func byOrder(m Message) string { return m.OrderID }
