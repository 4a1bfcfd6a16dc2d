package main

import (
	"cmp"
	"math/rand/v2"
	"slices"
	"strconv"
	"time"
)

const (
	workers   = 3
	handlers  = 8 // in each worker
	batchSize = 10

	// The times are far below their defaults, so that a trial takes seconds.
	ackWait    = time.Second
	lease      = 2 * time.Second
	retryDelay = 100 * time.Millisecond
	stall      = ackWait * 3 / 2
	frozenFor  = lease * 3 / 2
	step       = 25 * time.Millisecond // a handler's other work, on each side of its write

	// PostgreSQL ends a transaction that is idle this long, as a dark worker's may hold
	// the lock on its record. One that is stalled and then frozen is left alive.
	idleLimit = frozenFor + stall + time.Second

	failPercent  = 5
	stallPercent = 1
	maxLag       = 200 // orders between one and its duplicate
)

// An order carries the faults of its first delivery, so that they are the same
// whichever worker gets it.
type order struct {
	Meta        struct{ ID string }
	Fail, Stall bool
}

// A fault is what happens to a worker, which is then replaced.
type fault int

const (
	kill      fault = iota // SIGKILL
	terminate              // SIGTERM
	freeze                 // SIGSTOP until its leases have lapsed; it then finishes what it had begun
	darken                 // its connections pass nothing more, and the servers never see them close
)

// A blow is a fault for a worker, due once so many messages have gone out.
// Counting messages, not time, hits a slow strategy as often as a quick one.
type blow struct {
	after  uint64
	worker int
	fault  fault
}

// A plan is what every strategy has to get through.
type plan struct {
	orders   int
	messages []order
	blows    []blow
}

// faults is how many of each a plan has.
type faults [darken + 1]int

func newPlan(orders, duplicates int, counts faults, seed uint64) plan {
	random := rand.New(rand.NewPCG(seed, 0))
	fail, stalls, twice := random.Perm(orders), random.Perm(orders), random.Perm(orders)
	due := make([][]order, orders+maxLag)
	for i := range orders {
		var o order
		o.Meta.ID = strconv.Itoa(i + 1)
		if twice[i] < duplicates {
			later := i + 1 + random.IntN(maxLag)
			due[later] = append(due[later], o)
		}
		o.Fail, o.Stall = 100*fail[i] < failPercent*orders, 100*stalls[i] < stallPercent*orders
		due[i] = append(due[i], o)
	}

	p := plan{orders: orders, messages: slices.Concat(due...)}
	for f, count := range counts {
		for range count {
			// Not at either end, where a worker may be idle.
			after := (0.1 + 0.8*random.Float64()) * float64(len(p.messages))
			p.blows = append(p.blows, blow{uint64(after), random.IntN(workers), fault(f)})
		}
	}
	slices.SortStableFunc(p.blows, func(a, b blow) int { return cmp.Compare(a.after, b.after) })
	return p
}
