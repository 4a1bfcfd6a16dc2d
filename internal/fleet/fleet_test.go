// Package fleet tests the engine with a simulated fleet: a broker that redelivers,
// workers that crash and freeze, and a network that loses, delays and repeats calls.
//
//	go test ./internal/fleet -seeds 1-100000
//	go test ./internal/fleet -seeds 42 -count 100
//
// A seed fixes the settings, the messages and the timetable of faults. Every later
// choice comes from the seed, the name of what it is about, and how often that name
// has come up. A seed does not fix the engine's own jitter and tokens, the order of
// maps, or which goroutine goes first at one instant. A failure that turns on a close
// race may therefore need -count to show again, so each one prints its whole trace.
//
// A freeze stops a worker's handlers and its calls, but not the engine's timers.
package fleet

import (
	"flag"
	"fmt"
	"log/slog"
	"strconv"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/model"
)

var seeds = flag.String("seeds", "1-1400", "the seed, or range of seeds, to simulate")

func TestFleetKeepsItsGuarantees(t *testing.T) {
	from, to, isRange := strings.Cut(*seeds, "-")
	if !isRange {
		to = from
	}
	first, err1 := strconv.ParseUint(from, 10, 63)
	last, err2 := strconv.ParseUint(to, 10, 63)
	if err1 != nil || err2 != nil || first > last {
		t.Fatalf("-seeds is %q; want a seed such as 42, or a range such as 1-1000", *seeds)
	}
	defer slog.SetDefault(slog.Default())
	slog.SetDefault(slog.New(slog.DiscardHandler))

	outcomes := map[idempotency.Outcome]int{}
	for seed := first; seed <= last; seed++ {
		f := &fleet{seed: seed, rolls: map[name]uint64{}, outcomes: outcomes}
		if f.simulate(t); f.failure != "" {
			t.Fatalf("%s\nseed %d: %s\nreplay: go test ./internal/fleet -seeds %d -count 100", f.story(), seed, f.failure, seed)
		}
	}
	t.Log(outcomes)
	for o := idempotency.Deferred; o <= idempotency.Unavailable && last-first >= 1000; o++ {
		if outcomes[o] == 0 {
			t.Errorf("no seed led to the outcome %v", o)
		}
	}
}

// A fleet is the replicas of one consumer, and all that they talk to.
type fleet struct {
	seed uint64
	settings

	// Whatever the simulation does between two pauses, it does with mu held.
	mu       sync.Mutex
	rolls    map[name]uint64
	start    time.Time
	broker   broker
	workers  []*worker
	accounts map[string]*account
	records  model.Claimer
	memory   idempotency.InMemoryStore

	outcomes map[idempotency.Outcome]int
	trace    []line
	failure  string
}

// settings are those that the replicas have in common.
type settings struct {
	store       storeKind
	lease       time.Duration
	maxAttempts int
	fingerprint bool
	callFaults  int // in a hundred calls, while the storm lasts
}

type storeKind string

const (
	shared        storeKind = "shared"
	transactional storeKind = "transactional"
	inMemory      storeKind = "in memory"
	plain         storeKind = "plain"
)

// stormLeases is how long faults go on. After that every message must get through.
const stormLeases = 6

func (f *fleet) stormy() bool { return time.Since(f.start) < stormLeases*f.lease }

func (f *fleet) simulate(t *testing.T) {
	defer func() {
		if p := recover(); p != nil { // as synctest does if a goroutine is left
			f.mu.Lock()
			defer f.mu.Unlock()
			f.require(false, "%v", p)
		}
	}()
	synctest.Test(t, func(*testing.T) {
		f.begin()
		select {
		case <-f.broker.drained:
			time.Sleep(10 * f.lease) // for late calls, and the engine's work in the background
		case <-time.After(1000 * f.lease):
		}
		f.mu.Lock()
		defer f.mu.Unlock()
		f.checkEnd()
		close(f.broker.closed)
	})
}

func (f *fleet) begin() {
	f.mu.Lock()
	defer f.mu.Unlock()
	r := f.dice("fleet", "", "")
	f.settings = settings{
		store:       pick(r, shared, shared, shared, shared, transactional, transactional, transactional, inMemory, plain),
		lease:       pick(r, 2*time.Second, 3*time.Second),
		maxAttempts: pick(r, 0, 1, 2, 2, 3),
		fingerprint: r.percent(50),
		callFaults:  pick(r, 0, 3, 10, 30),
	}
	if f.store == plain || r.percent(15) {
		f.maxAttempts, f.fingerprint = 0, false
	}
	f.start, f.accounts = time.Now(), map[string]*account{}
	f.log("%+v", f.settings)
	f.publish()
	for i := range 2 + r.IntN(3) {
		f.hire("w" + strconv.Itoa(i))
	}
	if f.store != inMemory {
		for range pick(r, 0, 1, 2, 4) {
			f.scheduleFault(r)
		}
	}
}

// after runs step later, with the mutex held.
func (f *fleet) after(d time.Duration, step func()) {
	time.AfterFunc(d, func() {
		f.mu.Lock()
		defer f.mu.Unlock()
		step()
	})
}

// unlocked runs a step that may pause.
func (f *fleet) unlocked(step func()) {
	f.mu.Unlock()
	defer f.mu.Lock()
	step()
}

// pause reports whether d passed before stop was closed.
func (f *fleet) pause(d time.Duration, stop <-chan struct{}) bool {
	f.mu.Unlock()
	defer f.mu.Lock()
	if stop == nil {
		time.Sleep(d)
		return true
	}
	select {
	case <-time.After(d):
		return true
	case <-stop:
		return false
	}
}

// A line of the trace is formatted only if the seed fails.
type line struct {
	at     time.Duration
	format string
	args   []any
}

func (f *fleet) log(format string, args ...any) {
	if f.failure == "" {
		f.trace = append(f.trace, line{time.Since(f.start), format, args})
	}
}

func (f *fleet) story() string {
	var b strings.Builder
	for _, l := range f.trace {
		fmt.Fprintf(&b, "\n%9.4f %s", l.at.Seconds(), fmt.Sprintf(l.format, l.args...))
	}
	return b.String()
}

// require keeps the first failure, as later ones may only follow from it.
func (f *fleet) require(ok bool, format string, args ...any) {
	if !ok && f.failure == "" {
		f.failure = fmt.Sprintf(format, args...)
	}
}
