package idempotency

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"reflect"
	"time"
)

// A Guard holds the settings for wrapping a handler of messages of type M. Only
// Store is required. Each method copies the settings, and panics if they cannot
// work, so that a mistake shows at start-up.
type Guard[M any] struct {
	// Store records the finished messages.
	Store Store

	// Key returns a message's identity, which must be the same in every copy.
	// It is called once, before the handler. A message whose key is "" runs
	// every time. Nil means the string field Meta.ID. See [Join], [Digest] and
	// [MetaID].
	Key func(M) string

	// RequireKey refuses a message whose key is "" with [ErrNoKey].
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
	// Errors, panics, missed deadlines and crashes count. Waiting, store outages
	// and runs that the caller cancelled do not.
	// It needs an [InMemoryStore] or a [Claimer].
	MaxAttempts int

	// DeadLetter takes a message on its last failed run, with the cause, even if
	// that was a panic. If it returns nil, so does the delivery, and the count
	// starts afresh so that a redrive runs. If it fails, later deliveries go
	// straight to it, with [ErrExhausted] as the cause.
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
}

// An Outcome is what became of a message.
type Outcome uint8

// A delivery returns nil for Ran, Skipped, Unrecorded and DeadLettered.
const (
	Deferred     Outcome = iota // its batch stopped at an earlier message
	Ran                         // the handler succeeded
	Skipped                     // it was a duplicate
	Unrecorded                  // the handler succeeded but the store failed: a copy may run again
	DeadLettered                // DeadLetter accepted it
	Failed                      // the handler or DeadLetter failed
	Refused                     // ErrNoKey, ErrIDReused, ErrExhausted, or OnDuplicate failed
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
	backend
	metaID field // used if Key is nil

	// One of these is set.
	handle      func(context.Context, M) error
	handleBatch func(context.Context, []M) (int, error)
}

func (g Guard[M]) wrapper(hasHandler bool) *wrapper[M] {
	switch store := reflect.ValueOf(g.Store); {
	case !store.IsValid() || store.Kind() == reflect.Pointer && store.IsNil():
		panic("idempotency: the store is nil; pass one, such as NewInMemoryStore()")
	case !hasHandler:
		panic("idempotency: the handler is nil; pass the function that handles a message")
	case g.MaxAttempts < 0:
		panic("idempotency: MaxAttempts is negative; use 0 for no limit")
	case g.Lease < 0:
		panic("idempotency: Lease is negative; use 0 for the default")
	}
	g.Lease = min(cmp.Or(g.Lease, 15*time.Second), math.MaxInt64/4) // leaves room for sums
	g.Wait = cmp.Or(g.Wait, g.Lease+g.Lease/2)

	w := &wrapper[M]{Guard: g, backend: newBackend(g.Store, g.Lease, g.Wait)}
	if w.plain != nil && (g.Fingerprint != nil || g.MaxAttempts > 0) {
		panic(fmt.Sprintf("idempotency: a %T cannot keep what Fingerprint and MaxAttempts need; use an *InMemoryStore or a Claimer", g.Store))
	}
	if g.Key == nil {
		w.metaID = metaIDField(reflect.TypeFor[M]())
	}
	return w
}
