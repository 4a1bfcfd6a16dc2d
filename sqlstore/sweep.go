package sqlstore

import (
	"context"
	"log/slog"
	"sync/atomic"
	"time"

	"github.com/idempotency/idempotency"
)

const (
	sweepRows    = 500
	sweepTimeout = 10 * time.Second // for one batch
)

// A sweeper paces the removal of expired rows. Writes drive it, so an idle store has
// no goroutine, and no growth either.
type sweeper struct {
	opened time.Time
	pause  time.Duration
	next   atomic.Int64 // as a time since opened; 0 before start and during a sweep
	owed   atomic.Int64 // rows that may have been added since the sweep began, less those removed
}

func (w *sweeper) start(retention int64) {
	w.opened, w.pause = time.Now(), time.Duration(min(max(retention/2, 100), 30_000))*time.Millisecond
	w.next.Store(1)
}

// sweepIfDue starts removing expired rows, of every namespace in the table.
func (t *table) sweepIfDue(added int) {
	w := &t.sweeper
	w.owed.Add(int64(added))
	due := w.next.Load()
	if due == 0 || int64(time.Since(w.opened)) < due || !w.next.CompareAndSwap(due, 0) {
		return
	}
	go func() {
		w.owed.Store(0)
		for start := time.Now(); t.sweep(); start = time.Now() {
			if w.owed.Add(-sweepRows) < 0 { // while it gains on live traffic, that gets half the time
				w.owed.Store(0)
				time.Sleep(time.Since(start))
			}
		}
		w.next.Store(int64(time.Since(w.opened) + w.pause))
	}()
}

// sweep removes one batch, and reports whether to go on. If it removes few, either
// few are left or another process is at work.
func (t *table) sweep() bool {
	n, err := t.removeExpired("")
	if err != nil { // finding the rows that are not locked costs a write, so it is not the rule
		n, err = t.removeExpired("{skip locked}")
	}
	ctx, cancel := context.WithTimeout(context.Background(), sweepTimeout)
	defer cancel()
	// A database that is closed or down is no news; deliveries report that.
	if err != nil && causeOf(err) == 0 && t.db.PingContext(ctx) == nil {
		slog.Warn("idempotency: expired rows were not removed; trying again later", "error", wrap(err))
	}
	return n > sweepRows/2
}

func (t *table) removeExpired(locking string) (int64, error) {
	ctx, cancel := context.WithTimeout(context.Background(), sweepTimeout)
	defer cancel()
	type expired struct {
		request
		namespace string
	}
	found, err := query(ctx, t, stmt("SELECT id, namespace, state, token FROM {table} WHERE purge_at <= {now} ORDER BY purge_at LIMIT ? "+locking, int64(sweepRows)),
		func(e *expired) []any { return []any{&e.id, &e.namespace, &e.row.state, &e.row.token} })
	if err != nil {
		return 0, err
	}
	rs, nobody := make([]*request, len(found)), &idempotency.Claim{}
	for i := range found {
		found[i].Claim, rs[i] = nobody, &found[i].request
	}
	if err := t.addHeartbeats(ctx, rs); err != nil {
		return 0, err
	}
	byNamespace := map[string][]*request{}
	for i, r := range rs {
		if !r.running() {
			byNamespace[found[i].namespace] = append(byNamespace[found[i].namespace], r)
		}
	}
	if len(byNamespace) == 0 {
		return 0, nil
	}
	// A row may have been claimed again since. "+ 0" keeps the plan on the primary key.
	st, joint := stmt("{no wait} {delete} FROM {table} {by key} WHERE purge_at + 0 <= {now} {and no wait} AND"), "("
	for namespace, rs := range byNamespace {
		st, joint = st.then(stmt(joint).then(these(namespace, rs))), "OR"
	}
	return t.exec(ctx, st.then(stmt(")")))
}
