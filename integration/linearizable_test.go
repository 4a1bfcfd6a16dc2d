package integration

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/anishathalye/porcupine"

	"github.com/idempotency/idempotency"
)

type storeOp string

const (
	opClaim    storeOp = "claim"
	opRenew    storeOp = "renew"
	opRecord   storeOp = "record" // Finish with Done, or Remember
	opRelease  storeOp = "release"
	opSeen     storeOp = "seen" // answers Done, or nothing
	opForget   storeOp = "forget"
	historyIDs         = 6
)

// A storeCall is one operation on one id, with its answer.
type storeCall struct {
	op storeOp
	idempotency.Claim
	from, to int64
	raced    bool // with another call that may lock the id's record
}

// A modelRecord is one id in a sequential store whose leases never end.
type modelRecord struct {
	done         bool
	fingerprint  string
	owner, tally int64
}

// A storeModel holds the points on which stores may differ.
type storeModel struct {
	locksRows   bool // so that a free record can be busy
	claimsApart bool // from records, so that recording an id does not end another's claim
}

// step reports whether the store could give c's answer, and what r then becomes.
func (m storeModel) step(r modelRecord, c storeCall) (bool, modelRecord) {
	owned := r.owner != 0 && r.owner == c.Token
	switch c.op {
	case opClaim:
		switch {
		case r.done:
			return c.State == idempotency.Done && c.Fingerprint == r.fingerprint, r
		case r.owner != 0 && !owned:
			return c.State == idempotency.Running, r
		case c.State == idempotency.Running:
			return m.locksRows && c.raced, r
		case !owned:
			r.owner, r.tally = c.Token, r.tally+c.Add
		}
		return c.State == idempotency.Acquired && c.Tally == r.tally, r
	case opRenew:
		return owned && c.State == idempotency.Acquired || !owned && c.State == idempotency.Lost, r
	case opSeen:
		return r.done == (c.State == idempotency.Done), r
	case opRecord:
		if owned || !m.claimsApart {
			r.owner = 0
		}
		r.done, r.fingerprint, r.tally = true, c.Fingerprint, 0
	case opRelease:
		if owned {
			r.owner, r.tally = 0, r.tally+c.Add
		}
	case opForget:
		if r.done, r.fingerprint = false, ""; r.owner == 0 {
			r.tally = 0
		}
	}
	return true, r
}

type storeHistory struct {
	clock atomic.Int64
	mu    sync.Mutex
	calls map[string][]storeCall
}

func (h *storeHistory) now() int64 { return h.clock.Add(1) }

// add notes a call that began at from and has just returned.
func (h *storeHistory) add(op storeOp, from int64, claims ...idempotency.Claim) {
	to := h.now()
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, c := range claims {
		h.calls[c.ID] = append(h.calls[c.ID], storeCall{op: op, Claim: c, from: from, to: to})
	}
}

// callStore calls one of the three methods of a Store.
func (h *storeHistory) callStore(ctx context.Context, store idempotency.Store, random *rand.Rand) (err error) {
	c, from := idempotency.Claim{ID: fmt.Sprint(random.IntN(historyIDs))}, h.now()
	op := []storeOp{opRecord, opSeen, opSeen, opForget, opForget, opForget, opForget}[random.IntN(7)]
	switch op {
	case opRecord:
		err = store.Remember(ctx, c.ID)
	case opForget:
		err = store.Forget(ctx, c.ID)
	default:
		var seen bool
		if seen, err = store.Seen(ctx, c.ID); seen {
			c.State = idempotency.Done
		}
	}
	h.add(op, from, c)
	return err
}

// callClaimer asks again about the ids whose rows were locked, as a guard does.
func (h *storeHistory) callClaimer(ctx context.Context, store idempotency.Claimer, op storeOp, claims []idempotency.Claim) (err error) {
	for from, tries := h.now(), 0; len(claims) > 0; tries++ {
		switch op {
		case opClaim:
			err = store.Claim(ctx, claims, time.Hour)
		case opRenew:
			err = store.Renew(ctx, claims, time.Hour)
		default:
			err = store.Finish(ctx, claims)
		}
		var again []idempotency.Claim
		for _, c := range claims {
			switch {
			case c.Err == nil:
				h.add(op, from, c)
			case tries < 1000 && strings.Contains(strings.ToLower(c.Err.Error()), "lock"):
				c.Err = nil
				again = append(again, c)
				time.Sleep(5 * time.Millisecond)
			default:
				err = c.Err
			}
		}
		if claims = again; err != nil {
			return err
		}
	}
	return nil
}

// checkHistory has a client for each store mix its own calls with those of a
// Store, and checks the history against the model.
func checkHistory[S idempotency.Store](t *testing.T, m storeModel, stores []S, rounds int, call func(*storeHistory, S, *rand.Rand, int64) error) {
	h := &storeHistory{calls: map[string][]storeCall{}}
	var clients sync.WaitGroup
	for i, store := range stores {
		clients.Go(func() {
			random := rand.New(rand.NewPCG(1, uint64(i)))
			for round := range rounds {
				token := int64(1 + i + round/10*len(stores)) // kept for a while, so that calls repeat
				if err := errors.Join(call(h, store, random, token), h.callStore(t.Context(), store, random)); err != nil {
					t.Error(err)
					return
				}
			}
		})
	}
	clients.Wait()

	model := porcupine.Model{
		Init: func() any { return modelRecord{} },
		Step: func(r, c, _ any) (bool, any) { return m.step(r.(modelRecord), c.(storeCall)) },
	}
	total, raced, answers := 0, 0, map[idempotency.ClaimState]int{}
	for id, calls := range h.calls {
		var operations []porcupine.Operation
		for _, c := range calls {
			c.raced = slices.ContainsFunc(calls, func(o storeCall) bool {
				return o.from != c.from && o.from < c.to && c.from < o.to && o.op != opSeen && o.op != opRenew
			})
			if total++; c.raced {
				raced++
			}
			if c.op == opClaim {
				answers[c.State]++
			}
			operations = append(operations, porcupine.Operation{Input: c, Call: c.from, Return: c.to})
		}
		if result := porcupine.CheckOperationsTimeout(model, operations, hangLimit); result != porcupine.Ok {
			t.Errorf("the history of id %s is %s:", id, result)
			for _, c := range calls {
				t.Logf("%+v", c)
			}
			return
		}
	}
	t.Logf("%d operations, %d beside a write; claims: %d acquired, %d running, %d done",
		total, raced, answers[idempotency.Acquired], answers[idempotency.Running], answers[idempotency.Done])
	if raced == 0 || len(answers) != 3 {
		t.Error("the history is too tame to prove anything")
	}
}

func TestClaimersAreLinearizable(t *testing.T) {
	eachAtOnce(t, func(t *testing.T, b backend) {
		_, address := b.borrow(t)
		stores, namespace := make([]idempotency.Claimer, 5), fmt.Sprint(rand.Int64())
		for i := range stores {
			stores[i] = b.connect(t, address, namespace).store
		}
		checkHistory(t, storeModel{locksRows: b.redis == nil}, stores, 100, func(h *storeHistory, store idempotency.Claimer, random *rand.Rand, token int64) error {
			ids := random.Perm(historyIDs)[:1+random.IntN(3)]
			// Whatever the answers, so that strangers renew and finish too.
			for _, op := range []storeOp{opClaim, []storeOp{opClaim, opRenew}[random.IntN(2)], []storeOp{opRecord, opRelease, opRelease, opRelease}[random.IntN(4)]} {
				claims := make([]idempotency.Claim, len(ids))
				for i, id := range ids {
					claims[i] = idempotency.Claim{ID: fmt.Sprint(id), Token: token, Add: random.Int64N(3)}
					if op == opRecord {
						claims[i].State, claims[i].Fingerprint = idempotency.Done, fmt.Sprint(token)
					}
				}
				if err := h.callClaimer(t.Context(), store, op, claims); err != nil {
					return err
				}
			}
			return nil
		})
	})
}

// A delivery that runs is two operations: a claim up to the handler, and a
// record or release after it.
func TestInMemoryStoreIsLinearizable(t *testing.T) {
	stores := slices.Repeat([]*idempotency.InMemoryStore{{}}, 5)
	checkHistory(t, storeModel{claimsApart: true}, stores, 2000, func(h *storeHistory, store *idempotency.InMemoryStore, random *rand.Rand, token int64) error {
		c := idempotency.Claim{ID: fmt.Sprint(random.IntN(historyIDs)), Token: token, State: idempotency.Done}
		g := idempotency.Guard[string]{Store: store, Key: func(id string) string { return id }, Wait: -1}
		op, from := opClaim, h.now()
		err := g.Wrap(func(context.Context, string) error {
			c.State = idempotency.Acquired
			h.add(opClaim, from, c)
			runtime.Gosched()
			if op, from = opRecord, h.now(); random.IntN(2) == 0 {
				op = opRelease
				return errOrderFailed
			}
			return nil
		})(t.Context(), c.ID)
		if errors.Is(err, idempotency.ErrInFlight) {
			c.State = idempotency.Running
		} else if err != nil && !errors.Is(err, errOrderFailed) {
			return err
		}
		h.add(op, from, c)
		return nil
	})
}
