package idempotency

import (
	"context"
	"time"

	"github.com/idempotency/idempotency/internal/remote"
)

// A Store is one consumer's record of the messages that it has finished. Two
// consumers of the same messages need two stores.
//
// Ids are any bytes of any length, compared exactly: case, trailing spaces, NUL
// and invalid UTF-8 all count. Methods are called concurrently. A store that
// cannot answer returns an error; it never guesses.
//
// With only these three methods, concurrent copies of a message are held back
// within one wrapped handler. Each delivery makes one call of Seen and, if the
// handler succeeds, one of Remember, and neither is retried. To hold copies
// back across processes, implement [Claimer]. Package storetest checks both.
type Store interface {
	// Seen reports whether the id is remembered.
	Seen(ctx context.Context, messageID string) (bool, error)

	// Remember records the id as done. Doing so twice is no error.
	Remember(ctx context.Context, messageID string) error

	// Forget removes the id's finished record and its count of failures, so
	// that the message can run again. It leaves a running claim alone. An
	// unknown id is no error.
	Forget(ctx context.Context, messageID string) error
}

// A Claimer is a [Store] that processes share, and that lets one of them at a
// time hold an id. Waiting, renewing, retrying and grouping calls are the
// guard's work: each method makes one attempt and returns.
//
// An id's record is either done, with a fingerprint, or unfinished, with a tally
// and perhaps an owner's token and the end of its lease. Leases run on the
// store's clock, never the caller's. A done record is kept for the store's
// retention, and an unfinished one for that long after its lease.
//
// The ids in one call are distinct, and there are at most 500. Each is changed
// atomically, but not all together. Any call may arrive twice, and must leave
// the record as one would. A failure is either returned, which voids every
// answer, or put in the Err of the claims that it concerns. A record that the
// store cannot read is a failure, never [Done].
//
// A call may serve many deliveries. Its context has a deadline and the values
// of one of them, and may end as soon as the call returns. A panic in it is a
// failure.
//
// A guard calls only Claim, Renew and Finish. Seen, Remember and Forget are for
// your own code, so a decorator that overrides those changes no delivery.
type Claimer interface {
	Store

	// Claim tries to take each id, and sets its State:
	//
	//   - [Done], with Fingerprint set to the stored one, if the id is done.
	//   - [Running] if another token's lease has not ended, or the record is busy.
	//   - Otherwise [Acquired], with Tally set to the stored one. Token owns the
	//     record for a lease from now. Unless it was the owner already, Add has
	//     been added to the tally, which starts at 0.
	Claim(ctx context.Context, claims []Claim, lease time.Duration) error

	// Renew extends each record that Token owns to a lease from now, and sets
	// State to [Acquired]. For any other it sets [Lost] and changes nothing.
	Renew(ctx context.Context, claims []Claim, lease time.Duration) error

	// Finish ends claims. One that comes with State [Done] is recorded durably,
	// with its Fingerprint, whoever owns the record and even if there is none.
	// Any other is a release: if Token owns the record, Add is added to the
	// tally and the id is free at once; if not, nothing changes.
	Finish(ctx context.Context, claims []Claim) error
}

// A Claim is a request about one id to a [Claimer], and its answer.
type Claim struct {
	ID          string
	Token       int64  // positive, random, and this claim's own
	Fingerprint string // any bytes, at most 129; may be empty

	// The tally is a number that the store keeps for the guard, which counts
	// failed runs in it. Adding on Claim and taking back on release is what
	// makes a crash count.
	Add, Tally int64

	State ClaimState
	Err   error
}

// ClaimState is a [Claimer]'s answer about one id. The zero value is no answer,
// and counts as a failure.
type ClaimState uint8

// The answers of a [Claimer].
const (
	Acquired ClaimState = iota + 1 // the token owns the id
	Running                        // another token does
	Done                           // the id's handler has succeeded
	Lost                           // the token no longer owns the id
)

// A Record is what a store's Lookup method knows of an id. The zero value means
// that the id was never seen, or has expired.
type Record struct {
	Done, Running bool
	Failures      int       // counted runs that failed, with or without MaxAttempts; 0 once it is done
	Expires       time.Time // of a done record; in memory, to within the store's 5%
}

// remoteCall gives a method of a Claimer the types of package remote.
func remoteCall(method func(context.Context, []Claim, time.Duration) error, lease time.Duration) remote.Call {
	return func(ctx context.Context, requests []remote.Request) error {
		claims := make([]Claim, len(requests))
		for i, r := range requests {
			claims[i] = Claim{ID: r.ID, Token: r.Token, Fingerprint: r.Fingerprint, Add: r.Add, State: ClaimState(r.State)}
		}
		err := method(ctx, claims, lease)
		for i, c := range claims {
			r := &requests[i]
			r.State, r.Fingerprint, r.Tally, r.Err = remote.State(c.State), c.Fingerprint, c.Tally, c.Err
		}
		return err
	}
}
