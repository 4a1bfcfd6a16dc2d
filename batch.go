package idempotency

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/idempotency/idempotency/internal/backoff"
	"github.com/idempotency/idempotency/internal/keys"
	"github.com/idempotency/idempotency/internal/ledger"
	"github.com/idempotency/idempotency/internal/short"
	"github.com/idempotency/idempotency/internal/wiring"
)

// WrapBatch is [Guard.Wrap] for a handler of many messages at a time, in order.
//
// The handler gets the messages that are not duplicates, in a slice of its own,
// whose order it keeps. Like an [io.Writer], it returns how many leading ones it
// finished, and an error if that is not all. An error with the whole length, as
// from a failed flush, means that it finished none. Finished messages are recorded,
// so a handler that rolls back a transaction of its own returns 0;
// sqlstore.WrapBatchTx does that for you, and makes the writes exactly once.
//
// The wrapped handler returns the position, in the caller's slice, of the first
// message that is not finished: acknowledge those before it. The error,
// [Permanent] or not, is about that message alone; have the later ones redelivered.
//
// The handler may be called more than once for a batch, which is split at a
// message that must wait for a running copy or go to a hook. After a panic, a
// crash, or an error with nothing finished, the messages of that call run one at
// a time, and none is given up until it has failed alone.
func (g Guard[M]) WrapBatch(handler func(context.Context, []M) (int, error)) func(context.Context, []M) (int, error) {
	w := g.wrapper("WrapBatch", handler)
	w.handle = func(ctx context.Context, d *delivery[M]) error {
		values := d.called()
		n, err := handler(ctx, values)
		switch all := len(d.call); {
		case n < 0 || n > all:
			return errors.Join(fmt.Errorf("idempotency: the batch handler claims to have finished %d of %d messages", n, all), err)
		case n%all > 0 && d.reordered(values):
			return errors.Join(errReordered, err)
		case n < all && err == nil:
			err = errShortBatch
		}
		d.finished = n % len(d.call)
		return err
	}
	return func(ctx context.Context, values []M) (n int, err error) {
		d := w.open(values)
		defer d.close(ctx)
		d.identify()
		if d.deliver(ctx); d.next < len(values) {
			err = d.messages[d.next].result()
		}
		return d.next, err
	}
}

var (
	errShortBatch = errors.New("idempotency: the batch handler stopped early without an error")
	errReordered  = errors.New("idempotency: the batch handler reordered its slice, so nobody can tell which messages it finished; sort or filter a copy")
)

// WrapEach is [Guard.Wrap] for a handler of many messages at a time, on a broker
// that acknowledges them one by one.
//
// The handler gets the messages that are not duplicates, in a slice of its own. It
// returns an error or nil for each, or a nil slice if all went well. Any other
// length fails them all, as does an error once it has reordered the slice. The
// wrapped handler returns a result for each of the caller's messages. Copies
// within the batch share the first one's result.
//
// A message that fails or waits for a running copy holds up no other, so the
// handler may be called more than once, and not in the batch's order.
func (g Guard[M]) WrapEach(handler func(context.Context, []M) []error) func(context.Context, []M) []error {
	w := g.wrapper("WrapEach", handler)
	w.inOrder, w.handle = false, func(ctx context.Context, d *delivery[M]) error {
		values := d.called()
		results := handler(ctx, values)
		if results != nil && len(results) != len(d.call) {
			return fmt.Errorf("idempotency: the handler returned %d results for %d messages", len(results), len(d.call))
		} else if errors.Join(results...) != nil && d.reordered(values) {
			return errReordered
		}
		d.results = results
		return nil
	}
	return func(ctx context.Context, values []M) []error {
		d := w.open(values)
		defer d.close(ctx)
		d.identify()
		d.deliver(ctx)
		results := make([]error, len(values))
		for i := range results {
			results[i] = d.messages[i].result()
		}
		return results
	}
}

// A delivery is one call of a wrapped handler. A single message is a batch of one.
type delivery[M any] struct {
	*wrapper[M]
	progress[M]

	// These are kept from one delivery to the next.
	messages      []message
	call, entries []*ledger.Entry // for the handler, and for the ledger
	copier        keys.Copier
	invoke        func(context.Context) error // callHandler, bound once
}

type progress[M any] struct {
	ledger ledger.Ledger
	values []M
	one    [1]M

	next      int   // the messages before this one are finished
	window    int   // how many are claimed or called together, so that a batch with many splits stays linear
	failedEnd int   // the end of the last failed transaction, whose messages are being halved
	round     int32 // a Busy answer from an earlier one is out of date

	patience            backoff.Timer
	outOfTime           bool
	started, progressed bool // user code has run: in this delivery, in this round

	// What the last call of the handler left, besides its error.
	late      bool // its context had ended before it began
	finished  int
	results   []error
	leaseLost bool

	waited, inStore, inHandler time.Duration
}

type message struct {
	ledger.Entry
	err      error
	outcome  Outcome
	settled  bool
	attempt  int32
	round    int32 // of its State
	original int32 // one more than the position of an earlier copy in the batch
}

func (m *message) settle(outcome Outcome, err error) {
	m.settled, m.outcome, m.err = true, outcome, err
}

// over reports whether m holds a claim that it no longer needs.
func (m *message) over() bool { return m.settled && m.State == ledger.Acquired }

func (m *message) result() error {
	if m.outcome == DeadLettered {
		return nil
	}
	return m.err
}

const minWindow = 32

func (w *wrapper[M]) open(values []M) *delivery[M] {
	d, _ := w.spare.Get().(*delivery[M])
	if d == nil {
		d = &delivery[M]{wrapper: w}
		d.invoke = d.callHandler
	}
	d.ledger, d.values, d.patience.Limit = w.newLedger(), values, w.Wait
	return d
}

func (w *wrapper[M]) openOne(value M) *delivery[M] {
	d := w.open(nil)
	d.one[0], d.values = value, d.one[:]
	return d
}

func (d *delivery[M]) identify() {
	d.window, d.messages = len(d.values), slices.Grow(d.messages, len(d.values))[:len(d.values)]
	for i := range d.messages {
		m := &d.messages[i]
		m.Position, m.Alone, m.outcome, m.err = int32(i), len(d.values) == 1, Failed, errPanicked
		if m.ID = d.copier.Copy(keys.IfSet(d.Key(d.values[i]))); m.ID != "" && d.Fingerprint != nil {
			m.Fingerprint = d.copier.Copy(short.Form(d.Fingerprint(d.values[i])))
		}
		m.outcome, m.err = Deferred, nil
	}
}

// close is deferred, so that a panic too ends every claim and is reported.
func (d *delivery[M]) close(ctx context.Context) {
	d.release(ctx, d.messages, func(m *message) bool { return m.State == ledger.Acquired || m.State == ledger.Busy })
	for i := range d.messages {
		d.report(ctx, &d.messages[i])
	}
	clear(d.messages)
	d.messages, d.progress = d.messages[:0], progress[M]{}
	d.spare.Put(d)
}

// deliver decides the messages in rounds, until none has to wait.
func (d *delivery[M]) deliver(ctx context.Context) {
	for {
		var waiting []*ledger.Entry
		d.progressed = false
		for i := d.next; i < len(d.messages); i++ {
			m := &d.messages[i]
			if d.decide(ctx, m); !m.settled {
				waiting = append(waiting, &m.Entry)
			}
			if d.inOrder && (!m.settled || m.result() != nil) {
				break
			} else if d.inOrder {
				d.next, d.patience = i+1, backoff.Timer{Limit: d.Wait}
			}
		}
		if waiting == nil {
			return
		} else if !d.progressed {
			d.wait(ctx, waiting)
		}
		if !d.outOfTime {
			d.round++
		}
	}
}

// wait holds no claim while a copy runs, as that copy's batch may be waiting for one.
func (d *delivery[M]) wait(ctx context.Context, waiting []*ledger.Entry) {
	if head := waiting[0]; d.inOrder && head.Err == nil {
		d.release(ctx, d.messages[d.next:], func(m *message) bool { return m.State == ledger.Acquired })
		head.Alone, d.window = true, minWindow
	}
	start := d.clock()
	d.outOfTime = !d.ledger.Wait(ctx, waiting, &d.patience)
	d.waited += d.clock() - start
}

// span returns the messages that may be claimed or called with first.
func (d *delivery[M]) span(first *message) []message {
	rest := d.messages[first.Position:]
	if first.Alone {
		return rest[:1]
	} else if failed := d.failedEnd - int(first.Position); failed > 0 {
		return rest[:max(failed/2, 1)]
	}
	return rest[:min(len(rest), d.window)]
}

// claim asks the ledger about first, and about the messages that may go with it.
func (d *delivery[M]) claim(ctx context.Context, first *message) {
	span, asked := d.span(first), d.entries[:0]
	for i := range span {
		if m := &span[i]; !m.settled && (m == first || !m.Alone) && d.state(m) == ledger.Unknown {
			if m.End, m.round = ledger.Uncounted, d.round; m.ID == "" {
				m.State = ledger.Acquired
			} else {
				asked = append(asked, &m.Entry)
			}
		}
	}
	if d.entries = asked; len(asked) == 0 {
		return
	}
	start := d.storeClock()
	d.ledger.Acquire(ctx, asked, &d.patience)
	if d.inStore += d.storeClock() - start; first.Alone {
		return
	} else if asked[len(asked)-1].State == ledger.Unknown {
		d.window = minWindow
	}
	linkCopies(span)
	// A message is given up only after it has failed alone, and a crash counts in
	// full only against one that was claimed alone.
	d.release(ctx, span, func(m *message) bool {
		apart := m.State == ledger.Acquired && m.History != 0 && !m.Alone &&
			(m.History.Suspicions() > 0 || d.inOrder && d.spent(m, 1) && !d.spent(m, 0))
		m.Alone = m.Alone || apart
		return apart
	})
}

// linkCopies finds the messages that are busy behind an earlier one of their own batch.
func linkCopies(span []message) {
	firsts := map[string]int32{}
	for i := range span {
		if m := &span[i]; m.State == ledger.Busy && m.Err == nil && m.ID != "" {
			firsts[m.ID] = 0
		}
	}
	for i := 0; i < len(span) && len(firsts) > 0; i++ {
		m := &span[i]
		if first, ok := firsts[m.ID]; ok && !m.settled && first == 0 {
			firsts[m.ID] = m.Position + 1
		} else if ok && !m.settled && m.State == ledger.Busy {
			m.original = first
		}
	}
}

// gather sets the next call. It returns the messages from first to the end of that.
func (d *delivery[M]) gather(first *message) []message {
	span := d.span(first)
	d.call = append(d.call[:0], &first.Entry)
	for i := 1; i < len(span); i++ {
		m := &span[i]
		switch state := d.state(m); {
		case m.settled:
		case state == ledger.Acquired && !m.Alone && !d.spent(m, 0) && (m.ID != "" || !d.RequireKey):
			d.call = append(d.call, &m.Entry)
		case !d.inOrder:
		case d.OnDuplicate != nil:
			return span[:i]
		case state == ledger.Done && d.consumer.MaySkip(m.ID) == nil:
		case m.original > 0 && ledger.DoneWith(d.original(m).Fingerprint, m.Fingerprint) == ledger.Done && !d.original(m).settled:
		default:
			return span[:i]
		}
	}
	return span
}

func (d *delivery[M]) called() []M {
	values := make([]M, len(d.call))
	for i, e := range d.call {
		values[i] = d.values[e.Position]
	}
	return values
}

func (d *delivery[M]) reordered(values []M) bool { return wiring.Reordered(d.called(), values) }

// judge settles the messages that a call's result speaks of, and puts back the others.
func (d *delivery[M]) judge(ctx context.Context, err error) {
	if err == nil {
		d.finished, d.window = len(d.call), min(2*d.window, len(d.messages))
	} else if d.inOrder {
		d.window = max(2*d.finished, minWindow)
	}
	for i, e := range d.call[:d.finished] {
		if d.results != nil {
			d.end(ctx, e, d.results[i])
		} else {
			d.end(ctx, e, nil)
		}
	}
	switch rest := d.call[d.finished:]; {
	case err == nil:
	case !d.inOrder && len(rest) > 1, errors.Is(err, ledger.ErrTxEnded):
		for _, e := range rest {
			if d.end(ctx, e, err); !d.inOrder {
				e.End = ledger.Suspected
			}
		}
	case len(d.call) == 1, d.finished > 0, !Permanent(err) && (d.leaseLost || endOf(ctx, err) == ledger.Uncounted):
		d.end(ctx, rest[0], err)
		d.putBack(rest[1:], ledger.Uncounted)

	// From here on, any message of the call may be the cause.
	case d.atomic && ctx.Err() == nil:
		d.failedEnd = int(rest[len(rest)-1].Position) + 1
		d.putBack(rest, ledger.Uncounted)
	case d.atomic, Permanent(err), d.spent(&d.messages[rest[0].Position], 1):
		d.putBack(rest, ledger.Suspected)
	default:
		d.end(ctx, rest[0], err)
		d.putBack(rest[1:], ledger.Suspected)
	}
}

// putBack leaves messages undecided, with the claims that they have.
func (d *delivery[M]) putBack(entries []*ledger.Entry, end ledger.End) {
	for _, e := range entries {
		m := &d.messages[e.Position]
		m.outcome, m.err, m.attempt, m.round = Deferred, nil, 0, d.round
		m.End, m.Alone = end, m.Alone || end == ledger.Suspected
	}
}
