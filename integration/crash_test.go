package integration

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/idempotency/idempotency"
)

// Not parallel, as its many processes would starve the tests that have leases to renew.
func TestWorkerFaults(t *testing.T) {
	scenarios := []struct {
		name string
		run  func(*testing.T, drill, connection)
	}{
		{"random kills", killWorkersAtRandom},
		{"killed owner", killOwner},
		{"poison order", crashUntilExhausted},
		{"frozen owner fails", freezeOwner(trapFreezeFail)},
		{"frozen owner succeeds", freezeOwner(trapFreezeSucceed)},
	}
	eachAtOnce(t, func(t *testing.T, b backend) {
		started, shared := b.borrow(t)
		for _, s := range scenarios {
			var modes sync.WaitGroup
			for _, mode := range b.wrapModes() {
				modes.Go(func() {
					t.Run(s.name+"/"+string(mode), func(t *testing.T) {
						address := shared
						if started == nil { // a frozen transaction locks a whole SQLite file
							_, address = b.start(t)
						}
						d, c := newDrill(t, b, address, mode)
						s.run(t, d, c)
					})
				})
			}
			modes.Wait()
		}
	}, "go-redis", "go-redis-cluster", "pgx", "mariadb", "sqlite")
}

// killWorkersAtRandom plays an at-least-once queue for three workers. An order
// may run again only if a worker ran it and died before acknowledging it.
func killWorkersAtRandom(t *testing.T, d drill, c connection) {
	const wantKills, prefetch = 21, 3
	d.Lease = 3 * time.Second // a worker that is merely starved must not lose it
	type unacked struct {
		orders, ran []string
		worker      *workerProcess
		fresh       bool
	}
	var (
		random  = rand.New(rand.NewPCG(1, uint64(len(d.Mode))))
		crew    = newCrew(t)
		workers []*workerProcess
		pending = map[int]*unacked{}
		fuse    = map[*workerProcess]int{} // notes until the kill
		excused = map[string]int{}
		orders  []string

		parcels, kills, midRun, redelivered int
	)
	deliver := func(w *workerProcess, ids []string, fresh bool) {
		parcels++
		pending[parcels] = &unacked{orders: ids, worker: w, fresh: fresh}
		w.send(parcel{parcels, ids})
	}
	redeliver := func(ids []string) {
		redelivered += len(ids)
		deliver(workers[random.IntN(len(workers))], ids, false)
	}
	// Going on until some kill has interrupted a run keeps the test from proving nothing.
	enough := func() bool { return kills >= wantKills && midRun > 0 }
	feed := func(w *workerProcess) {
		if first := len(orders); !enough() {
			for range 1 + random.IntN(4) {
				orders = append(orders, nthOrder(len(orders)))
			}
			deliver(w, orders[first:], true)
		}
	}
	hire := func() {
		w := crew.hire(d)
		workers, fuse[w] = append(workers, w), 1+random.IntN(40)
		for range prefetch {
			feed(w)
		}
	}
	for range 3 {
		hire()
	}
	for !t.Failed() && (len(pending) > 0 || !enough()) {
		note := crew.next()
		w, p := note.from, pending[note.Parcel]
		switch {
		case note.died:
			kills++
			workers = slices.DeleteFunc(workers, func(other *workerProcess) bool { return other == w })
			hire()
			for number, p := range pending {
				if p.worker == w {
					delete(pending, number)
					midRun += len(p.ran)
					for _, id := range p.ran {
						excused[id]++
					}
					redeliver(p.orders)
				}
			}
		case note.Ran != "":
			p.ran = append(p.ran, note.Ran)
		default:
			delete(pending, note.Parcel)
			if note.Finished < len(p.orders) {
				redeliver(p.orders[note.Finished:])
			}
			if p.fresh {
				feed(w)
			}
		}
		if fuse[w]--; fuse[w] == 0 && !enough() {
			time.AfterFunc(time.Duration(random.IntN(3000))*time.Microsecond, func() { _ = w.Kill() })
		}
	}
	t.Logf("%d kills, %d runs unacknowledged at a kill, %d redeliveries", kills, midRun, redelivered)
	d.audit(t, c, orders, crew.runs, excused)
}

// killOwner kills a worker between its work and its record or commit.
func killOwner(t *testing.T, d drill, c connection) {
	d.Lease, d.Wait = time.Second, hangLimit // the retention is a day
	crew, order := newCrew(t), parcel{Orders: []string{trapOrder}}
	heir := crew.hire(d)
	d.Trap = trapCrash
	start := time.Now()
	crew.hire(d).send(order)
	if note := crew.result(); !note.died || crew.runs[trapOrder] != 1 {
		t.Fatalf("the owner did not die in its handler: %+v", note)
	}
	died := time.Now()
	for range 2 {
		heir.send(order)
		if note := crew.result(); note.Finished != 1 || crew.runs[trapOrder] != 2 {
			t.Fatalf("%d runs, want 2; the copy got %+v", crew.runs[trapOrder], note)
		}
	}
	if took := time.Since(start); took < d.Lease {
		t.Errorf("the copy ran after %v, within the owner's lease", took)
	}
	t.Log("the copy ran", time.Since(died).Round(time.Millisecond), "after the kill")
	d.audit(t, c, order.Orders, crew.runs, map[string]int{trapOrder: 1})
}

func crashUntilExhausted(t *testing.T, d drill, c connection) {
	d.Lease, d.Wait, d.MaxAttempts, d.Trap = 500*time.Millisecond, hangLimit, 2, trapCrash
	wantCrashes := d.MaxAttempts
	if d.Mode == viaBatch {
		wantCrashes++ // the first has no known culprit
	}
	crew, orders := newCrew(t), []string{"before", trapOrder, "after"}
	var w *workerProcess
	note, crashes := workerNote{died: true}, -1
	for ; note.died && crashes <= wantCrashes; crashes++ {
		w = crew.hire(d)
		w.send(parcel{Orders: orders})
		note = crew.result()
	}
	if crashes != wantCrashes || note.Finished != 1 || note.Err != idempotency.ErrExhausted.Error() {
		t.Fatalf("after %d crashes got %+v; want %d, then ErrExhausted for the second order", crashes, note, wantCrashes)
	}
	w.send(parcel{Orders: orders[2:]})
	if note := crew.result(); note.Finished != 1 {
		t.Errorf("the poison order's neighbour got %+v", note)
	}
	if rows := d.effects(t, c, nil)[trapOrder]; rows != 0 {
		t.Errorf("the poison order left %d rows", rows)
	}
	d.audit(t, c, []string{"before", "after"}, crew.runs, map[string]int{"before": wantCrashes - d.MaxAttempts})
}

// freezeOwner stops worker A past its lease, while copies arrive at B and C.
func freezeOwner(then trap) func(*testing.T, drill, connection) {
	return func(t *testing.T, d drill, c connection) {
		const lease = 500 * time.Millisecond
		crew, order, ctx := newCrew(t), []string{trapOrder}, t.Context()
		owner := d
		owner.Lease, owner.Wait, owner.Trap = lease, hangLimit, then
		a := crew.hire(owner)
		a.send(parcel{Orders: order})
		if note := crew.next(); note.Ran != trapOrder {
			t.Fatalf("A got %+v", note)
		}
		awaitCondition(t, "A is frozen", func() bool {
			stat, _ := os.ReadFile(fmt.Sprintf("/proc/%d/stat", a.Pid))
			return strings.Contains(string(stat), ") T ")
		})

		d.Lease, d.Wait = hangLimit, hangLimit
		began, results, proceed := make(chan struct{}, 2), make(chan error, 2), make(chan struct{})
		release := sync.OnceFunc(func() { close(proceed) })
		defer release()
		for range 2 {
			consume := d.consumer(c.guard(), func(context.Context, string) error {
				began <- struct{}{}
				<-proceed
				if then == trapFreezeSucceed { // this release must not undo A's record
					return errOrderFailed
				}
				return nil
			})
			go func() {
				_, err := consume(ctx, order)
				results <- err
			}()
		}
		wantOwners := 1
		if d.Mode == viaTx && d.Backend == "sqlite" { // the transaction has locked the file
			time.Sleep(3 * lease)
			if len(began)+len(results) > 0 {
				t.Fatal("a copy got past the frozen transaction")
			}
			if then == trapFreezeSucceed {
				wantOwners = 0
			}
		} else {
			awaitCondition(t, "a copy takes over", func() bool { return len(began) > 0 })
		}

		noFault(t, a.Signal(syscall.SIGCONT))
		switch note := crew.result(); {
		case then == trapFreezeSucceed && note.Finished != 1,
			then == trapFreezeFail && !strings.Contains(note.Err, errOrderFailed.Error()),
			then == trapFreezeFail && d.Mode != viaTx && !strings.Contains(note.Err, idempotency.ErrLeaseLost.Error()):
			t.Fatalf("the thawed owner got %+v", note)
		}
		d.Wait = -1
		probe := d.consumer(c.guard(), func(context.Context, string) error { return errors.New("a further copy ran") })
		if then == trapFreezeFail && d.Mode != viaTx {
			if _, err := probe(ctx, order); !errors.Is(err, idempotency.ErrInFlight) {
				t.Errorf("A's release did not leave the new owner's claim: %v", err)
			}
		}
		release()
		for range 2 {
			if err := <-results; err != nil && !errors.Is(err, errOrderFailed) {
				t.Errorf("a copy got %v", err)
			}
		}
		if len(began) != wantOwners {
			t.Errorf("%d new owners, want %d", len(began), wantOwners)
		}
		if _, err := probe(ctx, order); err != nil {
			t.Errorf("the order did not stay done: %v", err)
		}
		crew.runs[trapOrder] += len(began)
		d.audit(t, c, order, crew.runs, map[string]int{trapOrder: 1})
	}
}
