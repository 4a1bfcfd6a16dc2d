package idempotency

import "errors"

// Redelivering the message later cures these errors. Test with [errors.Is].
var (
	// ErrInFlight means that a copy was still running when the wait ended.
	ErrInFlight = errors.New("idempotency: another copy of the message is running, or the handler is wrapped twice on one store")

	// ErrUnavailable means that the store could not answer, so the handler did
	// not run. The error also wraps the cause.
	ErrUnavailable = errors.New("idempotency: the store is unavailable")

	// ErrLeaseLost is the [context.Cause] of a handler's context when its claim
	// may have lapsed. If the handler then fails, the error wraps this too.
	ErrLeaseLost = errors.New("idempotency: the claim's lease was lost")
)

// Redelivering does not cure these errors; see [Permanent].
var (
	// ErrNoKey means that [Guard.RequireKey] is set and the message has no key.
	ErrNoKey = errors.New("idempotency: the message has no key")

	// ErrIDReused means that the key is done with another [Guard.Fingerprint].
	ErrIDReused = errors.New("idempotency: the message's id was used before for other content")

	// ErrExhausted means that the message has failed [Guard.MaxAttempts] times.
	ErrExhausted = errors.New("idempotency: the message has used up its attempts")
)

// Permanent reports whether err is [ErrNoKey], [ErrIDReused] or [ErrExhausted].
// Such a message has not been handled and redelivery will not help: move it to
// a dead-letter queue. After any other error, have it redelivered.
func Permanent(err error) bool {
	return errors.Is(err, ErrNoKey) || errors.Is(err, ErrIDReused) || errors.Is(err, ErrExhausted)
}

var (
	errPanicked = errors.New("idempotency: the handler or a hook panicked or ended its goroutine")
	errLate     = errors.New("the lease ran out before the handler could start")
)
