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
// effect and its record leaves the message to run again; sqlstore.WrapTx closes
// that gap for writes to a SQL database.
package idempotency

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"runtime/debug"
	"unsafe"

	"github.com/idempotency/idempotency/internal/backoff"
	"github.com/idempotency/idempotency/internal/handoff"
	"github.com/idempotency/idempotency/internal/short"
)

// Wrap returns a handler that runs handler once for each value of the message's
// string field Meta.ID. M is a struct or a pointer to one; for other messages,
// set [Guard.Key].
//
// A message is remembered when handler returns nil, and its later copies are
// skipped. An error or panic is passed on, and the next copy runs. A copy that
// arrives during a run waits for its result. A message with no id always runs.
//
// Wrap panics if store or handler is nil, or M has no such field.
func Wrap[M any, H ~func(context.Context, M) error](store Store, handler H) H {
	return Guard[M]{Store: store}.Wrap(handler)
}

// Wrap is the function [Wrap] with g's settings.
func (g Guard[M]) Wrap(handler func(context.Context, M) error) func(context.Context, M) error {
	w := g.wrapper(handler != nil)
	w.handle = handler
	usual := w.local && w.Key == nil && w.Fingerprint == nil
	return func(ctx context.Context, m M) error {
		var ds [1]delivery
		ms, d := unsafe.Slice(&m, 1), &ds[0]
		if w.Observe != nil {
			defer w.report(ctx, ds[:])
		}
		if usual {
			d.id = w.metaID.in(unsafe.Pointer(&m)) // identify, without the call
		}
		if d.id == "" {
			if w.identify(&m, d); !w.local || d.state == keyless {
				return w.deliver(ctx, ms, ds[:], nil)
			}
		}
		// In memory, the two usual cases take these steps directly: the calls
		// between them would cost a quarter of the delivery.
		w.memory.use(&w.memory.ids).claim(d, nil)
		if d.state == done && w.OnDuplicate == nil {
			return d.end(Skipped, nil)
		}
		if w.memory.loadTally(d); d.state != acquired || w.spent(d, 1) {
			return w.deliver(ctx, ms, ds[:], nil)
		}
		defer w.memory.finish(d)
		d.begin(attempt)
		if err := handler(ctx, m); err != nil {
			_, err = w.fail(ctx, ms, ds[:], 0, err)
			return err
		}
		d.succeed()
		return nil
	}
}

func (w *wrapper[M]) identify(m *M, d *delivery) {
	if w.Key != nil {
		d.id = w.Key(*m)
	} else {
		d.id = w.metaID.in(unsafe.Pointer(m))
	}
	if d.id == "" {
		d.state = keyless
	} else if w.Fingerprint != nil {
		d.fingerprint = short.Form(w.Fingerprint(*m))
	}
}

// deliver decides for one message, the only one in ms and ds: skip, run or wait.
// If the store has been asked already, d.state or storeErr is its answer.
func (w *wrapper[M]) deliver(ctx context.Context, ms []M, ds []delivery, storeErr error) error {
	d := &ds[0]
	var timer backoff.Timer
	for wasRunning := false; ; {
		if d.state == unknown && storeErr == nil {
			storeErr = w.claim(ctx, ds)
		}
		switch {
		case d.state == done && w.OnDuplicate == nil:
			return d.end(Skipped, nil)
		case d.state == done:
			return w.duplicate(ctx, &ms[0], d)
		case d.state == reused:
			return d.end(Refused, ErrIDReused)
		case d.state == keyless && w.RequireKey:
			return d.end(Refused, ErrNoKey)
		case d.state == keyless || d.state == acquired:
			_, err := w.run(ctx, ms, ds)
			if storeErr = handoff.NotStarted(err); storeErr == nil {
				return err
			}
		}
		if !w.wait(ctx, ds, &timer, w.Wait) {
			// A question cut short by the caller says nothing about the store.
			if storeErr != nil && (!wasRunning || ctx.Err() == nil) {
				return d.end(Unavailable, withContext(ctx, fmt.Errorf("%w: %w", ErrUnavailable, storeErr)))
			}
			return d.end(InFlight, withContext(ctx, ErrInFlight))
		}
		wasRunning, storeErr = d.state == running, nil
		d.reset()
	}
}

// withContext adds the end of ctx to the reasons for giving up.
func withContext(ctx context.Context, err error) error {
	if ended := ctx.Err(); ended != nil && !errors.Is(err, ended) {
		return fmt.Errorf("%w: %w", err, ended)
	}
	return err
}

func (w *wrapper[M]) duplicate(ctx context.Context, m *M, d *delivery) error {
	d.outcome, d.err = Refused, errPanicked
	if err := w.OnDuplicate(ctx, *m); err != nil {
		return d.end(Refused, err)
	}
	return d.end(Skipped, nil)
}

// spent reports whether d has no attempt left after that many more failures.
func (w *wrapper[M]) spent(d *delivery, more int64) bool {
	return w.MaxAttempts > 0 && d.state == acquired && d.tally/attempt+more >= int64(w.MaxAttempts)
}

// run gives the handler the messages that are for it, which include the first,
// and ends their claims whatever happens. It returns how many of ms are finished.
func (w *wrapper[M]) run(ctx context.Context, ms []M, ds []delivery) (n int, err error) {
	runCtx, lease := w.hold(ctx, ds)
	defer w.settle(ctx, ds, lease)
	if lease.lost() {
		return 0, handoff.StoreError{Err: errLate}
	}
	if w.spent(&ds[0], 0) {
		return w.giveUp(runCtx, ms, ds, 0, ErrExhausted)
	}

	count, returned := 0, false
	for i := range ds {
		if ds[i].runs() {
			ds[i].begin(suspicion)
			count++
		}
	}
	if count == 1 {
		ds[0].begin(attempt)
		if w.DeadLetter != nil && w.spent(&ds[0], 1) { // there may be no later delivery to do it
			defer func() {
				if returned {
					return
				}
				if p := recover(); p != nil {
					cause := fmt.Errorf("idempotency: the handler panicked: %v\n%s", p, debug.Stack())
					if n, err = w.giveUp(runCtx, ms, ds, 0, cause); err != nil {
						panic(p)
					}
				}
			}()
		}
	}
	blame := true
	if w.handle == nil {
		n, blame, err = w.callBatch(runCtx, ms, ds, count)
	} else if err = w.handle(runCtx, ms[0]); err == nil {
		n = 1
	}
	returned = true
	for i := range ds {
		switch d := &ds[i]; {
		case i >= n:
			d.outcome, d.err, d.charge, d.handled = Deferred, nil, 0, false
		case d.handled:
			d.succeed()
		default:
			d.outcome = Skipped
		}
	}
	switch {
	case n == len(ds) || handoff.NotStarted(err) != nil:
		return n, err
	case !blame:
		return n, ds[n].end(Failed, err)
	}
	return w.fail(runCtx, ms, ds, n, err)
}

// fail deals with the handler's error for message n, and returns as run does.
func (w *wrapper[M]) fail(ctx context.Context, ms []M, ds []delivery, n int, err error) (int, error) {
	d := &ds[n]
	d.begin(attempt)
	switch {
	case errors.Is(ctx.Err(), context.Canceled): // not the message's fault
		d.charge = 0
		if errors.Is(context.Cause(ctx), ErrLeaseLost) && !errors.Is(err, ErrLeaseLost) {
			err = fmt.Errorf("%w: %w", ErrLeaseLost, err)
		}
	case w.DeadLetter != nil && w.spent(d, 1):
		return w.giveUp(ctx, ms, ds, n, err)
	}
	return n, d.end(Failed, err)
}

// giveUp disposes of message n, which has no attempt left, and returns as run does.
func (w *wrapper[M]) giveUp(ctx context.Context, ms []M, ds []delivery, n int, cause error) (int, error) {
	d := &ds[n]
	if w.DeadLetter == nil {
		return n, d.end(Refused, ErrExhausted)
	}
	d.outcome, d.err = Failed, cause
	if ctx.Err() != nil { // the hook should not inherit the deadline that the handler missed
		ctx = w.grace.Detach(ctx)
	}
	if err := w.DeadLetter(ctx, ms[n], cause); err != nil {
		// The cause is only quoted: a consumer that saw ErrExhausted would stop redelivering.
		return n, d.end(Failed, fmt.Errorf("idempotency: DeadLetter failed: %w (after: %s)", err, cause.Error()))
	}
	d.outcome, d.charge = DeadLettered, -d.tally
	return n + 1, nil
}

// settle records the messages that ran and releases the other claims.
func (w *wrapper[M]) settle(ctx context.Context, ds []delivery, l *lease) {
	if w.finish(ctx, ds, l) || w.Observe != nil {
		return
	}
	for i := range ds {
		if d := &ds[i]; d.outcome == Unrecorded {
			slog.ErrorContext(ctx, "idempotency: a handled message was not recorded, so a copy may run again", "key", d.id, "error", d.err)
		}
	}
}

func (w *wrapper[M]) report(ctx context.Context, ds []delivery) {
	for i := range ds {
		d := &ds[i]
		e := Event{Key: d.id, Outcome: d.outcome, Err: d.err}
		if d.handled {
			e.Attempt = int(d.tally/attempt) + 1
		}
		w.Observe(ctx, e)
	}
}
