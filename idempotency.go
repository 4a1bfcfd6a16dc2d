// Package idempotency runs a queue consumer's handler once for each message,
// however often the message is delivered.
//
//	app.Handle(urn, idempotency.Wrap(store, handler))
//
// It keeps two rules:
//
//  1. A delivery returns nil only if the message's handler has succeeded, now
//     or before, or one of your own hooks accepted it. In doubt a message runs
//     twice; it is never lost.
//  2. The runtime's attempts are not spent on this package's troubles. A running
//     copy, a crashed owner and a short store outage are waited out.
//
// [Wrap] is all that most consumers need. [Guard] adds other keys, hooks, a
// limit on attempts, and batches. [InMemoryStore] serves one process; packages
// redisstore and sqlstore serve many. A process that dies between the handler's
// effect and its record leaves the message to run again; sqlstore.WrapTx and
// WrapIn close that gap for writes to a SQL database.
package idempotency

import (
	"context"
	"errors"
	"fmt"
	"runtime/debug"
	"strings"
	"time"

	"github.com/idempotency/idempotency/internal/keys"
	"github.com/idempotency/idempotency/internal/ledger"
	"github.com/idempotency/idempotency/internal/short"
)

// Redelivering the message later cures these errors. Test with [errors.Is].
var (
	// ErrInFlight means that a copy was still running when the wait ended.
	ErrInFlight = errors.New("idempotency: another copy of the message is running, or the handler is wrapped twice on one store")

	// ErrUnavailable means that the store could not answer, so the handler did
	// not run or its transaction is not known to have committed. The error also
	// wraps the cause.
	ErrUnavailable = errors.New("idempotency: the store is unavailable")

	// ErrLeaseLost is the [context.Cause] of a handler's context when its claim
	// may have lapsed. If the handler then fails, the error wraps this too.
	ErrLeaseLost = errors.New("idempotency: the claim's lease was lost")

	// ErrTransient is for a handler to wrap when the failure is not the message's
	// fault, as in an outage downstream. The run does not count as an attempt.
	ErrTransient = errors.New("idempotency: a transient failure")
)

// Redelivering does not cure these errors; see [Permanent].
var (
	// ErrNoKey means that [Guard.RequireKey] is set and the message has no key.
	ErrNoKey = errors.New("idempotency: the message has no key")

	// ErrIDReused means that the key is done with another [Guard.Fingerprint].
	ErrIDReused = errors.New("idempotency: the message's id was used before for other content")

	// ErrExhausted means that the message has failed [Guard.MaxAttempts] times.
	ErrExhausted = errors.New("idempotency: the message has used up its attempts")

	// ErrPoison is for a handler to wrap when the message can never succeed. It
	// goes to [Guard.DeadLetter] at once, if there is one.
	ErrPoison = errors.New("idempotency: the message cannot be handled")
)

var errPanicked = errors.New("idempotency: the handler or a hook panicked or ended its goroutine")

// Permanent reports whether err is [ErrNoKey], [ErrIDReused], [ErrExhausted] or
// [ErrPoison]. Such a message has not been handled and redelivery will not help:
// move it to a dead-letter queue. After any other error, have it redelivered.
func Permanent(err error) bool { return isAny(err, ErrNoKey, ErrIDReused, ErrExhausted, ErrPoison) }

func isAny(err error, targets ...error) bool {
	return len(targets) > 0 && (errors.Is(err, targets[0]) || isAny(err, targets[1:]...))
}

// Wrap returns a handler that runs handler once for each value of the message's
// field Meta.ID or Meta.Id, which is anything that [KeyOf] takes. M is a struct
// or a pointer to one; for other messages, set [Guard.Key].
//
// A message is remembered when handler returns nil, and its later copies are
// skipped. An error or panic is passed on, and the next copy runs. A copy that
// arrives during a run waits for its result. A message with no id always runs.
//
// Two handlers that both need the same message need a store each. If two named
// functions are seen to share one, their duplicates get an error that says so.
//
// Wrap panics if store or handler is nil, or M has no such field.
func Wrap[M any, H ~func(context.Context, M) error](store Store, handler H) H {
	return Guard[M]{Store: store}.Wrap(handler)
}

// Wrap is the function [Wrap] with g's settings.
func (g Guard[M]) Wrap(handler func(context.Context, M) error) func(context.Context, M) error {
	w := g.wrapper("Wrap", handler)
	w.handle = func(ctx context.Context, d *delivery[M]) error { return handler(ctx, d.values[0]) }
	if w.memory != nil {
		return func(ctx context.Context, value M) error { return w.shortcut(ctx, value, handler) }
	}
	return func(ctx context.Context, value M) error {
		d := w.openOne(value)
		defer d.close(ctx)
		d.identify()
		d.deliver(ctx)
		return d.messages[0].result()
	}
}

// shortcut takes the two usual ways through decide directly, in memory: it skips a
// done id, and records a first run that succeeds. It hands anything else to resume.
func (w *wrapper[M]) shortcut(ctx context.Context, value M, handler func(context.Context, M) error) (err error) {
	var e ledger.Entry
	var start time.Duration
	failure := errPanicked
	defer func() {
		if failure != nil {
			err = w.resume(ctx, value, &e, failure, start)
		}
	}()
	if e.ID = keys.IfSet(w.Key(value)); e.ID != "" && w.Fingerprint != nil {
		e.Fingerprint = short.Form(w.Fingerprint(value))
	}
	if e.ID != "" && len(e.ID) <= short.Verbatim && w.consumer.Alone() {
		w.memory.claim(&e)
	}
	switch {
	case e.State == ledger.Done && w.OnDuplicate == nil:
		if failure = nil; w.Observe != nil {
			w.Observe(ctx, Event{Key: strings.Clone(e.ID), Outcome: Skipped})
		}
	case e.State == ledger.Acquired && e.History == 0 && (w.MaxAttempts == 0 || w.MaxAttempts > 1 && ctx.Err() == nil):
		var buf [short.Verbatim]byte
		e.ID, e.Fingerprint, e.End, start = keys.CopyTo(buf[:], e.ID), "", ledger.Succeeded, w.clock()
		if failure = handler(ctx, value); failure != nil {
			break
		} else if w.memory.release(&e); w.Observe != nil {
			w.Observe(ctx, Event{Key: strings.Clone(e.ID), Outcome: Ran, Attempt: 1, InHandler: w.clock() - start})
		}
	default:
		failure = nil
		return w.resume(ctx, value, &e, nil, 0)
	}
	return nil
}

// resume makes a delivery of what shortcut has begun, and of its failure if there was one.
func (w *wrapper[M]) resume(ctx context.Context, value M, e *ledger.Entry, failure error, start time.Duration) error {
	d := w.openOne(value)
	defer d.close(ctx)
	d.messages = append(d.messages, message{Entry: ledger.Entry{
		ID: d.copier.Copy(e.ID), Fingerprint: d.copier.Copy(e.Fingerprint), Alone: true, State: e.State, History: e.History, Ticket: e.Ticket,
	}})
	m := &d.messages[0]
	switch {
	case failure == nil:
		d.deliver(ctx)
	case m.State == ledger.Acquired:
		m.attempt, d.inHandler = 1, w.clock()-start
		d.end(ctx, &m.Entry, failure)
		d.parkIfHopeless(ctx, m)
	default: // Key or Fingerprint panicked
		m.settle(Failed, failure)
	}
	return m.result()
}

// endOf says whether a handler's result counts against the message.
func endOf(ctx context.Context, err error) ledger.End {
	switch {
	case err == nil:
		return ledger.Succeeded
	case isAny(err, ErrPoison, errPanicked):
	case errors.Is(ctx.Err(), context.Canceled), isAny(err, ErrTransient, ErrInFlight, ErrUnavailable, ErrLeaseLost, errShortBatch):
		return ledger.Uncounted
	}
	return ledger.Failed
}

// decide is the decision for every message of every wrapper: skip, run or wait. It
// returns when m is settled, or has to wait.
func (d *delivery[M]) decide(ctx context.Context, m *message) {
	for !m.settled {
		switch state := d.state(m); {
		case m.ID == "" && d.RequireKey:
			m.settle(Refused, ErrNoKey)
		case state == ledger.Unknown:
			d.claim(ctx, m)
		case state == ledger.Done:
			d.skip(ctx, m)
		case state == ledger.Reused:
			m.settle(Refused, ErrIDReused)
		case state == sameAsOriginal:
			m.settle(d.original(m).outcome, d.original(m).err)
		case state == ledger.Acquired && d.spent(m, 0):
			m.settle(Refused, ErrExhausted)
			d.deadLetter(ctx, m)
			d.release(ctx, d.messages[m.Position:][:1], (*message).over)
		case state == ledger.Acquired && d.started && ctx.Err() != nil:
			m.settle(Deferred, ctx.Err()) // or it would be charged for a deadline that it never had
		case state == ledger.Acquired:
			d.run(ctx, m)
		case state == ledger.Busy && !d.outOfTime:
			return
		case m.Err != nil:
			m.settle(Unavailable, withContext(ctx, fmt.Errorf("%w: %w", ErrUnavailable, m.Err)))
		default:
			m.settle(InFlight, withContext(ctx, ErrInFlight))
		}
	}
}

// sameAsOriginal is the state of a copy whose original, in the same batch, has not succeeded.
const sameAsOriginal = ledger.Reused + 1

// state returns the ledger's answer about m, if that still holds.
func (d *delivery[M]) state(m *message) ledger.State {
	if m.original > 0 {
		switch o := d.original(m); {
		case !o.settled:
			return ledger.Busy
		case o.outcome == Ran:
			return ledger.DoneWith(o.Fingerprint, m.Fingerprint)
		case o.State != ledger.Done && o.State != ledger.Reused && ledger.DoneWith(o.Fingerprint, m.Fingerprint) == ledger.Done:
			return sameAsOriginal
		}
	}
	if m.State == ledger.Busy && m.round != d.round {
		return ledger.Unknown
	}
	return m.State
}

func (d *delivery[M]) original(m *message) *message { return &d.messages[m.original-1] }

// withContext adds the end of ctx to the reasons for giving up.
func withContext(ctx context.Context, err error) error {
	if ended := ctx.Err(); ended != nil && !errors.Is(err, ended) {
		return fmt.Errorf("%w: %w", err, ended)
	}
	return err
}

// spent reports whether m has no attempt left after that many more failures.
func (w *wrapper[M]) spent(m *message, more int) bool {
	return w.MaxAttempts > 0 && m.ID != "" && m.History.Failures()+more >= w.MaxAttempts
}

func (d *delivery[M]) skip(ctx context.Context, m *message) {
	var err error
	if d.OnDuplicate == nil {
		err = d.consumer.MaySkip(m.ID)
	} else {
		m.outcome, m.err, d.started = Refused, errPanicked, true
		err = d.OnDuplicate(ctx, d.values[m.Position])
	}
	if m.settle(Skipped, nil); err != nil {
		m.settle(Refused, err)
	}
}

// run gives the handler first and the messages that can go with it, and ends the
// claims of those that it settles.
func (d *delivery[M]) run(ctx context.Context, first *message) {
	span := d.gather(first)
	for _, e := range d.call { // as it will stand if the handler panics
		m := &d.messages[e.Position]
		m.outcome, m.err, m.attempt, m.End = Failed, errPanicked, int32(m.History.Failures()+1), ledger.Failed
		if len(d.call) > 1 {
			m.End = ledger.Suspected
		}
		d.consumer.Running(m.ID)
	}
	err := d.runOrPark(ctx, first)
	switch {
	case first.settled:
	case err == ledger.ErrAgain: //nolint:errorlint // a wrapped one is not this ledger's own
		d.putBack(d.call, ledger.Uncounted)
		return
	default:
		d.judge(ctx, err)
	}
	d.progressed = true
	for _, e := range d.call {
		if e.End == ledger.Failed {
			d.parkIfHopeless(ctx, &d.messages[e.Position])
		}
	}
	d.release(ctx, span, (*message).over)
}

func (d *delivery[M]) parkIfHopeless(ctx context.Context, m *message) {
	if m.settled && (d.spent(m, 1) || errors.Is(m.err, ErrPoison)) {
		d.deadLetter(ctx, m)
	}
}

// callHandler is called by the ledger, with the context that goes with the claims.
func (d *delivery[M]) callHandler(ctx context.Context) (err error) {
	start := d.clock()
	defer func() { d.inHandler += d.clock() - start }()
	d.late = ctx.Err() != nil
	err = d.handle(ctx, d)
	d.leaseLost = (err != nil || d.results != nil) && errors.Is(context.Cause(ctx), ErrLeaseLost)
	return err
}

// end settles a message with its handler's result.
func (d *delivery[M]) end(ctx context.Context, e *ledger.Entry, err error) {
	outcome := Ran
	if err != nil {
		if outcome = Failed; d.leaseLost && !errors.Is(err, ErrLeaseLost) {
			err = fmt.Errorf("%w: %w", ErrLeaseLost, err)
		}
	}
	d.messages[e.Position].settle(outcome, err)
	switch e.End = endOf(ctx, err); {
	case e.End != ledger.Failed || ctx.Err() == nil || errors.Is(err, ErrPoison):
	case d.late:
		e.End = ledger.Uncounted
	case len(d.call) > 1: // any message of the call may have used up the time
		e.End = ledger.Suspected
	}
}

// release ends the claims of the chosen messages in span.
func (d *delivery[M]) release(ctx context.Context, span []message, chosen func(*message) bool) {
	d.entries = d.entries[:0]
	for i := range span {
		if m := &span[i]; m.ID != "" && chosen(m) {
			if d.entries = append(d.entries, &m.Entry); m.End != ledger.Succeeded && m.State == ledger.Acquired {
				d.consumer.Failed(m.ID)
			}
		}
	}
	if len(d.entries) > 0 {
		start := d.storeClock()
		d.ledger.Release(ctx, d.entries)
		d.inStore += d.storeClock() - start
	}
}

// runOrPark sends a panic on a last attempt to DeadLetter, as there may be no later
// delivery to do it.
func (d *delivery[M]) runOrPark(ctx context.Context, first *message) (err error) {
	if d.DeadLetter != nil && len(d.call) == 1 && d.spent(first, 1) {
		defer func() {
			if p := recover(); p != nil {
				first.settle(Failed, fmt.Errorf("idempotency: the handler panicked: %v\n%s", p, debug.Stack()))
				if d.deadLetter(ctx, first); first.err != nil && first.outcome != DeadLettered {
					panic(p)
				}
			}
		}()
	}
	d.started, d.finished, d.results, d.leaseLost = true, 0, nil, false
	start := d.storeClock()
	defer func() { d.inStore += d.storeClock() - start }() // with the handler's time, which report takes out
	return d.ledger.Run(ctx, d.call, d.invoke)
}

// deadLetter offers m, which is settled with an error, to the hook.
func (d *delivery[M]) deadLetter(ctx context.Context, m *message) {
	if d.DeadLetter == nil {
		return
	}
	if ctx.Err() != nil { // the hook should not inherit the deadline that the handler missed
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(context.WithoutCancel(ctx), d.Lease)
		defer cancel()
	}
	m.outcome, d.started = Failed, true
	if err := d.DeadLetter(ctx, d.values[m.Position], m.err); err != nil {
		// The cause is only quoted: a consumer that saw ErrExhausted would stop redelivering.
		m.err = fmt.Errorf("idempotency: DeadLetter failed: %w (after: %s)", err, m.err.Error())
		return
	}
	m.outcome, m.End = DeadLettered, ledger.Parked
}
