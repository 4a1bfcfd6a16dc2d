package main

import (
	"context"
	"errors"
	"math/rand/v2"
	"sync"
	"time"
)

const handlersPerWorker = 4

// A queue is an at-least-once broker for one consumer, and the account of its orders.
// It takes all its memory at the start, so that it hides no leak.
type queue struct {
	settings
	ready chan int

	mu                   sync.Mutex
	random               *rand.Rand
	orders               []order
	unacked              int // copies, sent or still to be
	deliveries, refusals int
}

type order struct {
	copies, runs int
	acked        time.Time
}

// newQueue has one order in five sent twice.
func newQueue(s settings) *queue {
	n := int(s.length.Seconds() * float64(s.rate))
	q := &queue{settings: s, ready: make(chan int, 2*n), random: rand.New(rand.NewPCG(s.seed, 0)), orders: make([]order, n)}
	for i := range q.orders {
		q.orders[i].copies = 1 + q.random.IntN(5)/4
		q.unacked += q.orders[i].copies
	}
	return q
}

func (q *queue) draw(n int) int {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.random.IntN(n)
}

func (q *queue) sendAfter(d time.Duration, n int) { time.AfterFunc(d, func() { q.ready <- n }) }

// produce sends a copy either on the heels of its original or up to a lease later.
func (q *queue) produce(ctx context.Context) {
	start := time.Now()
	for n := range q.orders {
		if !sleep(ctx, time.Until(start.Add(time.Duration(n)*time.Second/time.Duration(q.rate)))) {
			return
		}
		if q.ready <- n; q.orders[n].copies > 1 {
			q.sendAfter(q.lease*time.Duration(q.draw(2)*q.draw(100))/100, n)
		}
	}
}

var errDeclined = errors.New("the order was declined")

// work is what a handler does besides its effect. A few runs fail, panic or need a renewal.
func (q *queue) work(ctx context.Context) error {
	switch luck := q.draw(1000); {
	case luck < 2:
		panic(errDeclined)
	case luck < 20:
		return errDeclined
	case luck < 23:
		sleep(ctx, q.lease*3/2)
	default:
		sleep(ctx, time.Duration(luck)*10*time.Microsecond)
	}
	return context.Cause(ctx)
}

func (q *queue) ran(n int) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.orders[n].runs++
}

func (q *queue) consume(ctx context.Context, handle func(context.Context, int) error) {
	for {
		select {
		case <-ctx.Done():
			return
		case n := <-q.ready:
			q.deliver(ctx, handle, n)
		}
	}
}

func (q *queue) deliver(ctx context.Context, handle func(context.Context, int) error, n int) {
	err := errDeclined
	defer func() {
		if p := recover(); p != nil && p != any(errDeclined) {
			panic(p)
		}
		q.mu.Lock()
		defer q.mu.Unlock()
		if q.deliveries++; err == nil {
			q.orders[n].acked = time.Now()
			q.unacked--
			return
		} else if !errors.Is(err, errDeclined) {
			q.refusals++
		}
		q.sendAfter(q.lease/100, n)
	}()
	err = handle(ctx, n)
}

func (q *queue) drained() bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.unacked == 0
}

func (q *queue) ackedSince(t time.Time) (n int) {
	q.mu.Lock()
	defer q.mu.Unlock()
	for _, o := range q.orders {
		if o.acked.After(t) {
			n++
		}
	}
	return n
}
