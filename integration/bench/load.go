package main

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync/atomic"
	"time"
)

// A source gives a worker its ids. Each phase of a measurement calls it anew.
type source func(phase, worker int) (next func() string)

func newIDs(phase, worker int) func() string {
	r := rand.NewChaCha8([32]byte{byte(phase), byte(worker), byte(worker >> 8)})
	return func() string { return uuids(r, 0) }
}

// doneIDs has each worker repeat one id, which the warm-up completes.
func doneIDs(_, worker int) func() string {
	id := newIDs(0, worker)()
	return func() string { return id }
}

// mixedIDs makes every tenth id a copy of an earlier one.
func mixedIDs(phase, worker int) func() string {
	next, r := newIDs(phase, worker), rand.New(rand.NewPCG(1, 2))
	var ids []string
	return func() string {
		if len(ids)%10 == 9 {
			ids = append(ids, ids[r.IntN(len(ids))])
		} else {
			ids = append(ids, next())
		}
		return ids[len(ids)-1]
	}
}

// A load is workers that each take the next poll as soon as they are free.
type load struct {
	workers, batch int
	ids            source
}

func (l load) String() string {
	if l.batch > 1 {
		return fmt.Sprint("batches of ", l.batch)
	}
	return fmt.Sprint(l.workers, " worker", when(l.workers > 1, "s"))
}

// on returns a measurement, in microseconds per message, that takes about two seconds.
func (l load) on(connect func() consumer) func() float64 {
	return func() float64 {
		consume := connect()
		if l.workers > 1 { // a crowd opens the whole pool, and prepares statements on all of it
			load{2 * poolSize, l.batch, l.ids}.run(consume, 0, 100*time.Millisecond)
		}
		l.run(consume, 1, 400*time.Millisecond) // PostgreSQL plans a statement afresh for its first runs on each connection
		return l.run(consume, 2, time.Second) / 1e3
	}
}

// run returns the nanoseconds per message. It waits for every delivery that it
// began: workers that queue for a pool finish in waves, which a cut would split.
func (l load) run(consume consumer, phase int, length time.Duration) float64 {
	var messages atomic.Int64
	end := time.Now().Add(length)
	perWorker := timed(l.workers, l.workers, func(ctx context.Context, worker, _ int) {
		next, ms := l.ids(phase, worker), make([]envelope, l.batch)
		for more := true; more; more = time.Now().Before(end) {
			for i := range ms {
				ms[i].Meta.ID = next()
			}
			if err := consume(ctx, ms); !errors.Is(err, errFailed) {
				check(err)
			}
			messages.Add(int64(l.batch))
		}
	})
	return perWorker * float64(l.workers) / float64(messages.Load())
}
