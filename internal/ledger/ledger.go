// Package ledger is the seam between the decision to skip, run or wait and whatever
// keeps the records: memory, a plain store, or a store that processes share.
package ledger

import (
	"context"
	"errors"
	"time"

	"github.com/idempotency/idempotency/internal/backoff"
)

// A Ledger serves one delivery at a time. The delivery ends by releasing each of
// its entries that is Acquired or Busy.
type Ledger interface {
	// Acquire tries once to claim each entry, and sets its State. After a failure
	// it may leave later ones Unknown. Time that it loses counts against patience.
	Acquire(ctx context.Context, entries []*Entry, patience *backoff.Timer)

	// Wait pauses until Busy entries are worth asking about again, and reports
	// false if patience or ctx ends first.
	Wait(ctx context.Context, entries []*Entry, patience *backoff.Timer) bool

	// Run calls handler for Acquired entries, which need not have an ID, and
	// returns its error or that of committing its work. If the store got in the way and
	// nothing took effect, it makes the entries Busy and returns ErrAgain.
	Run(ctx context.Context, entries []*Entry, handler func(context.Context) error) error

	// Release ends the entries' claims, each by its End. Those that Succeeded become
	// Done, with Err set if the record may not have landed; others become Unknown.
	Release(ctx context.Context, entries []*Entry)
}

var (
	// ErrAgain is the result of a Run that has to be decided afresh.
	ErrAgain = errors.New("ledger: ask again")

	// ErrTxEnded is in the result of a Run whose handler ended its own transaction.
	// Some of the work may have committed, so the call is not to be repeated.
	ErrTxEnded = errors.New("the transaction ended inside the handler")
)

// An Entry is one message of a delivery.
type Entry struct {
	// The decision writes these,
	ID, Fingerprint string
	Position        int32 // in the delivery
	Alone           bool  // it shares no call, so a crash would be its own
	End             End

	// and the ledger these.
	State   State
	History History // of an Acquired entry, before this claim
	Err     error   // the store's failure
	Ticket  Ticket
}

// A Ticket is where a claim in memory was put, so that ending it needs no lookup.
type Ticket struct {
	Hash         uint64
	Place, Epoch uint32
}

// A State is the store's answer about an entry.
type State uint8

// The states.
const (
	Unknown     State = iota // there is no answer yet
	Acquired                 // this delivery holds the claim
	Busy                     // a copy is running or, if Err is set, the store may recover
	Unavailable              // the store failed, and is not to be asked again
	Done                     // the message was handled
	Reused                   // its id was, with another fingerprint
)

// DoneWith is the state of an entry whose id is done with the stored fingerprint.
func DoneWith[S string | []byte](stored S, fingerprint string) State {
	if fingerprint != "" && len(stored) > 0 && string(stored) != fingerprint {
		return Reused
	}
	return Done
}

// An End is how a claim's run ended.
type End uint8

// The ends.
const (
	Uncounted End = iota // it did not run, or failed through no fault of its own
	Succeeded
	Failed
	Suspected // a call of several messages failed, and any may be the cause
	Parked    // it went to a dead-letter queue, and starts afresh if it comes back
)

// Overtime returns a channel that fires when a delivery must stop waiting for its
// store: a moment after its deadline, or after its handler returned if that is
// later. Without a deadline it is nil.
func Overtime(ctx context.Context, returned time.Time) <-chan time.Time {
	deadline, ok := ctx.Deadline()
	if !ok {
		return nil
	}
	if returned.After(deadline) {
		deadline = returned
	}
	return time.After(time.Until(deadline.Add(350 * time.Millisecond)))
}

// ErrOvertime is why a record that is still on its way counts as not made.
var ErrOvertime = errors.New("the store had not answered by the delivery's deadline")
