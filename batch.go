package idempotency

import (
	"context"
	"errors"
	"fmt"
	"math/bits"
	"slices"
	"sync"

	"github.com/idempotency/idempotency/internal/handoff"
	"github.com/idempotency/idempotency/internal/idtable"
)

// WrapBatch is [Guard.Wrap] for a handler of many messages at a time.
//
// The handler gets the messages that are not duplicates, in order, in a slice
// of its own. Like an [io.Writer], it returns how many leading ones it finished,
// and an error if that is not all. The wrapped handler returns the position, in
// the caller's slice, of the first message that is not finished: acknowledge
// those before it. The error, [Permanent] or not, is about that message alone;
// have the later ones redelivered. If the handler returns an error although it
// finished every message, the position is the end of the slice.
//
// The handler may be called more than once for a batch, which is split at a
// message that must wait for a running copy or go to a hook. Only the message
// that failed is charged an attempt. After a panic or crash, the messages that
// were in that call run one at a time, so that the culprit is found.
func (g Guard[M]) WrapBatch(handler func(context.Context, []M) (int, error)) func(context.Context, []M) (int, error) {
	w := g.wrapper(handler != nil)
	w.handleBatch = handler
	return w.deliverBatch
}

var deliveries = sync.Pool{New: func() any { return new([]delivery) }}

// After a split, the store is asked about twice as many messages as were just
// finished, and at least this many. Asking about all the rest each time would
// make a batch with many splits quadratic.
const minWindow = 32

func (w *wrapper[M]) deliverBatch(ctx context.Context, ms []M) (pos int, err error) {
	buf := deliveries.Get().(*[]delivery)
	ds := slices.Grow(*buf, len(ms))[:len(ms)]
	defer func() {
		clear(ds)
		*buf = ds[:0]
		deliveries.Put(buf)
	}()
	if w.Observe != nil {
		defer w.report(ctx, ds)
	}
	for i := range ms {
		w.identify(&ms[i], &ds[i])
	}
	for window := len(ms); pos < len(ms) && err == nil; {
		end := pos + min(window, len(ms)-pos)
		var n int
		n, err = w.deliverSome(ctx, ms[pos:end], ds[pos:end])
		pos, window = pos+n, max(2*n, minWindow)
		if err == nil && pos < len(ms) {
			err = ctx.Err() // or the rest would be charged for a deadline that they never had
		}
	}
	return pos, err
}

// deliverSome runs the leading messages that need no decision of their own, and
// hands the next one to deliver. It never waits while it holds a claim.
func (w *wrapper[M]) deliverSome(ctx context.Context, ms []M, ds []delivery) (int, error) {
	split, asked, storeErr := w.claimLeading(ctx, ds)
	n, err := 0, error(nil)
	for ; n < split && !ds[n].runs(); n++ {
		ds[n].outcome = Skipped
	}
	if n < split {
		var ran int
		ran, err = w.run(ctx, ms[n:split], ds[n:split])
		n += ran
		if handoff.NotStarted(err) != nil {
			split, storeErr, err = n, nil, nil
		}
	}
	if err == nil && n == split && n < len(ds) && (n == 0 || ctx.Err() == nil) {
		if ds[n].state == running || ds[n].state == acquired {
			ds[n].reset() // the answer is stale, or the claim was given back
			storeErr = nil
		}
		if err = w.deliver(ctx, ms[n:n+1], ds[n:n+1], storeErr); err == nil {
			n++
		}
	}
	for i := n; i < asked && err == nil; i++ {
		ds[i].reset()
	}
	return n, err
}

// claimLeading claims messages up to the first that needs a decision of its own,
// at split, and holds no claim from there on. The store was asked about ds[:asked].
func (w *wrapper[M]) claimLeading(ctx context.Context, ds []delivery) (split, asked int, err error) {
	keep := 0 // stays 0 if a plain store panics
	defer func() { w.abandon(ctx, ds[keep:asked]) }()
	var held heldIDs
	for ; split < len(ds); split++ {
		d := &ds[split]
		if split == asked {
			asked += min(w.reach(), len(ds)-split)
			err = w.claim(ctx, ds[split:asked])
		}
		if d.state == running && w.OnDuplicate == nil {
			// A repeat within the batch is finished when its first copy is.
			if first := held.find(ds[:split], d); first != nil && doneWith(first.fingerprint, d.fingerprint) == done {
				d.state = done
			}
		}
		ordinary := d.state == acquired && d.tally%attempt == 0 && !w.spent(d, 0) ||
			d.state == done && w.OnDuplicate == nil ||
			d.state == keyless && !w.RequireKey
		if !ordinary {
			break
		}
	}
	if keep = split; split == 0 && ds[0].state == unknown {
		keep = 1 // deliver asks again at once, and finds the claim if it was made
	}
	return split, asked, err
}

var errShortBatch = errors.New("idempotency: the batch handler stopped early without an error")

// callBatch calls the handler with the count messages that are for it. It returns
// the position of the first that is not finished, and whether that one failed.
func (w *wrapper[M]) callBatch(ctx context.Context, ms []M, ds []delivery, count int) (pos int, blame bool, err error) {
	own := make([]M, 0, count)
	for i := range ds {
		if ds[i].handled {
			own = append(own, ms[i])
		}
	}
	n, err := w.handleBatch(ctx, own)
	switch {
	case n < 0 || n > count:
		n, err = 0, errors.Join(fmt.Errorf("idempotency: the batch handler claims to have finished %d of %d messages", n, count), err)
	case n == count:
		return len(ds), false, err
	case err == nil:
		err = errShortBatch
	default:
		blame = true
	}
	for ; n > 0 || !ds[pos].handled; pos++ {
		if ds[pos].handled {
			n--
		}
	}
	return pos, blame, err
}

// heldIDs finds a batch's own claims by id. It indexes them only when asked, and
// is not a map because filling one would cost a third as much as the claims.
type heldIDs struct {
	slots   []int32 // 1 + a position in the batch; 0 if free
	indexed int
}

// find looks for repeat's id in ds, which starts with the ds of the last call.
func (h *heldIDs) find(ds []delivery, repeat *delivery) *delivery {
	if 2*len(ds) >= len(h.slots) {
		*h = heldIDs{slots: make([]int32, 1<<bits.Len(uint(min(64*len(ds), 2*cap(ds)))))}
	}
	mask := uint64(len(h.slots) - 1)
	home := func(d *delivery) uint64 {
		k := idtable.Key{Hash: d.ticket.hash}
		if k.Hash == 0 {
			k.Set(d.id)
		}
		return k.Hash >> 32 & mask
	}
	for ; h.indexed < len(ds); h.indexed++ {
		if d := &ds[h.indexed]; d.state == acquired {
			i := home(d)
			for h.slots[i] != 0 {
				i = (i + 1) & mask
			}
			h.slots[i] = int32(h.indexed + 1)
		}
	}
	for i := home(repeat); h.slots[i] != 0; i = (i + 1) & mask {
		if d := &ds[h.slots[i]-1]; d.id == repeat.id {
			return d
		}
	}
	return nil
}
