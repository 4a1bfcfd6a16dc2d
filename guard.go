package idempotency

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"math"
	"reflect"
	"sync"
	"time"

	"github.com/idempotency/idempotency/internal/keys"
	"github.com/idempotency/idempotency/internal/ledger"
	"github.com/idempotency/idempotency/internal/remote"
	"github.com/idempotency/idempotency/internal/wiring"
)

// A Guard holds the settings for wrapping a handler of messages of type M. Only
// Store is required. Each method copies the settings, and panics if they cannot
// work, so that a mistake shows at start-up.
type Guard[M any] struct {
	// Store records the finished messages.
	Store Store

	// Key returns a message's identity, which must be the same in every copy.
	// It is called once, before the handler. A message whose key is "" or the
	// nil UUID has no key, and runs every time. Nil means [KeyOf] the field
	// Meta.ID or Meta.Id. See also [Join], [Digest] and [MetaID].
	Key func(M) string

	// RequireKey refuses a message that has no key with [ErrNoKey].
	RequireKey bool

	// Fingerprint sums up a message's content. A message whose key is done with
	// another fingerprint gets [ErrIDReused] instead of being skipped; if either
	// fingerprint is "", it is a plain duplicate. Runtimes rewrite fields such
	// as attempts on redelivery, so hash the data and not the envelope.
	// It needs an [InMemoryStore] or a [Claimer].
	Fingerprint func(M) string

	// OnDuplicate is called in place of the handler for a message that is done.
	// Its result is the message's result. Nil means skip and return nil.
	OnDuplicate func(context.Context, M) error

	// MaxAttempts is how many failed runs a message is allowed; 0 means no limit.
	// After that it goes to DeadLetter, or without one gets [ErrExhausted].
	// Errors, panics, missed deadlines and crashes count. Waiting, store outages,
	// [ErrTransient] and runs that the caller cancelled do not.
	// It needs an [InMemoryStore] or a [Claimer].
	MaxAttempts int

	// DeadLetter takes a message on its last failed run, even if that was a
	// panic, or at once after [ErrPoison]. If it returns nil, so does the
	// delivery, and the count starts afresh so that a redrive runs. If it fails
	// for a message that has no attempt left, later deliveries go straight to
	// it, with [ErrExhausted] as the cause.
	DeadLetter func(context.Context, M, error) error

	// Lease is how long a claim on a [Claimer] outlives a crashed owner. It is
	// renewed while the handler runs, so it need not cover the handler. Zero
	// means 15 seconds.
	Lease time.Duration

	// Wait is how long a delivery waits for a running copy, or for a [Claimer]
	// that cannot answer. Zero means 1.5 leases; negative means never wait.
	Wait time.Duration

	// Observe is called once for each message, just before the wrapped handler
	// returns or passes on a panic. It may be called concurrently.
	Observe func(context.Context, Event)
}

// An Event tells [Guard.Observe] what became of one message.
type Event struct {
	Key     string // "" if the message has none
	Outcome Outcome
	Attempt int   // which run this was, from 1; 0 if the handler did not get the message
	Err     error // what went wrong, even if the delivery returned nil

	// Where the delivery's time went. The messages of a batch share these.
	Waited    time.Duration // for a running copy, or to try the store again
	InStore   time.Duration // in the store's calls, begin and commit included; 0 in memory
	InHandler time.Duration // 0 if the handler did not get the message
}

// An Outcome is what became of a message.
type Outcome uint8

// A delivery returns nil for Ran, Skipped, Unrecorded and DeadLettered.
const (
	Deferred     Outcome = iota // its batch stopped before it
	Ran                         // the handler succeeded
	Skipped                     // it was a duplicate
	Unrecorded                  // the handler succeeded but the store failed: a copy may run again
	DeadLettered                // DeadLetter accepted it
	Failed                      // the handler, Key, Fingerprint or DeadLetter failed
	Refused                     // ErrNoKey, ErrIDReused, ErrExhausted; a duplicate that was not acknowledged
	InFlight                    // ErrInFlight
	Unavailable                 // ErrUnavailable
)

var outcomeNames = [...]string{
	"deferred", "ran", "skipped", "unrecorded", "dead_lettered", "failed", "refused", "in_flight", "unavailable",
}

// String returns a name fit for a log field or a metric label, such as "in_flight".
func (o Outcome) String() string {
	if int(o) >= len(outcomeNames) {
		return fmt.Sprintf("Outcome(%d)", uint8(o))
	}
	return outcomeNames[o]
}

// MarshalText returns the same name as String.
func (o Outcome) MarshalText() ([]byte, error) { return []byte(o.String()), nil }

// A wrapper is a checked Guard with its defaults filled in, around one handler.
type wrapper[M any] struct {
	Guard[M]
	handle    func(context.Context, *delivery[M]) error // gives the handler d.call
	inOrder   bool                                      // a message that is not finished holds up the later ones
	atomic    bool                                      // a call is a transaction
	memory    *InMemoryStore                            // the store, if it is one
	newLedger func() ledger.Ledger
	consumer  *wiring.Consumer
	spare     *sync.Pool // of deliveries
}

// wrapper checks the settings of the method that has the given name.
func (g Guard[M]) wrapper(method string, handler any) *wrapper[M] {
	switch store := reflect.ValueOf(g.Store); {
	case !store.IsValid() || store.Kind() == reflect.Pointer && store.IsNil():
		panic("idempotency: the store is nil; pass one, such as NewInMemoryStore()")
	case reflect.ValueOf(handler).IsNil():
		panic("idempotency: the handler is nil; pass the function that handles a message")
	case g.MaxAttempts < 0:
		panic("idempotency: MaxAttempts is negative; use 0 for no limit")
	case g.Lease < 0:
		panic("idempotency: Lease is negative; use 0 for the default")
	}
	if g.Key == nil {
		var err error
		if g.Key, err = keys.MetaID[M](); err != nil {
			panic(fmt.Sprintf("idempotency: %v; set Guard.Key to say what identifies a message", err))
		}
	}
	g.Lease = min(cmp.Or(g.Lease, 15*time.Second), math.MaxInt64/4) // leaves room for sums
	g.Wait = cmp.Or(g.Wait, g.Lease+g.Lease/2)

	w := &wrapper[M]{Guard: g, inOrder: true, spare: new(sync.Pool)}
	var store any = g.Store
	tx, _ := store.(remote.Transactor)
	if w.atomic = tx != nil; w.atomic {
		store, handler = tx.Wrapped()
		method += " in a transaction"
	}
	w.consumer = wiring.Register(store, method, handler)
	switch s := g.Store.(type) {
	case *InMemoryStore: // and not a type that embeds one, whose methods must be called
		s.limits()
		w.memory, w.newLedger = s, func() ledger.Ledger { return memoryLedger{s} }
	case Claimer:
		finish := func(ctx context.Context, claims []Claim, _ time.Duration) error { return s.Finish(ctx, claims) }
		w.newLedger = remote.New(remote.Config{
			Claim: remoteCall(s.Claim, g.Lease), Renew: remoteCall(s.Renew, g.Lease), Finish: remoteCall(finish, 0),
			Room: remote.RoomOf(store), Transactor: tx, Lease: g.Lease, Wait: g.Wait, Limited: g.MaxAttempts > 0, ErrLeaseLost: ErrLeaseLost,
		}).Ledger
	default:
		if err := wiring.CheckDecorator[Store, Claimer](s); err != nil {
			panic("idempotency: " + err.Error())
		}
		if g.Fingerprint != nil || g.MaxAttempts > 0 {
			panic(fmt.Sprintf("idempotency: a %T cannot keep what Fingerprint and MaxAttempts need; use an *InMemoryStore or a Claimer", s))
		}
		plain := &ledger.Plain{Ledger: memoryLedger{&InMemoryStore{MaxIDs: 100_000}}, Store: s, Timeout: g.Lease}
		w.newLedger = func() ledger.Ledger { return plain }
	}
	return w
}

// report tells Observe of a message. Without one, it logs what must not go unseen.
func (d *delivery[M]) report(ctx context.Context, m *message) {
	if d.Observe == nil && m.Err == nil {
		return
	}
	e := Event{Key: m.ID, Outcome: m.outcome, Err: m.err, Waited: d.waited, InStore: max(d.inStore-d.inHandler, 0)}
	if m.attempt > 0 {
		e.Attempt, e.InHandler = int(m.attempt), d.inHandler
	}
	if m.outcome == Ran && m.State == ledger.Done && m.Err != nil {
		e.Outcome, e.Err = Unrecorded, fmt.Errorf("%w: recording a success: %w", ErrUnavailable, m.Err)
	}
	if d.Observe != nil {
		d.Observe(ctx, e)
	} else if e.Outcome == Unrecorded {
		slog.ErrorContext(ctx, "idempotency: a handled message was not recorded, so a copy may run again", "key", e.Key, "error", e.Err)
	}
}

var epoch = time.Now()

// clock stands still unless anybody is observing.
func (w *wrapper[M]) clock() time.Duration {
	if w.Observe == nil {
		return 0
	}
	return time.Since(epoch)
}

// storeClock also stands still in memory.
func (w *wrapper[M]) storeClock() time.Duration {
	if w.memory != nil {
		return 0
	}
	return w.clock()
}
