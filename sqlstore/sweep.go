package sqlstore

import (
	"context"
	"log/slog"
	"math"
	"time"
)

const (
	sweepRows    = 500
	sweepTimeout = 10 * time.Second // for one batch
)

// sweepIfDue starts removing expired rows, of every namespace in the table.
// Writes drive it, so an idle store has no goroutine, and no growth either.
func (s *Store) sweepIfDue() {
	due := s.nextSweep.Load()
	if int64(time.Since(s.opened)) < due || !s.nextSweep.CompareAndSwap(due, math.MaxInt64) {
		return
	}
	go func() {
		for more := true; more; {
			start := time.Now()
			if more = s.sweep(); more {
				time.Sleep(time.Since(start)) // live traffic gets at least half the time
			}
		}
		pause := time.Duration(min(max(s.retention/2, 100), 30_000)) * time.Millisecond
		s.nextSweep.Store(int64(time.Since(s.opened) + pause))
	}()
}

// sweep removes one batch, and reports whether there may be more.
func (s *Store) sweep() bool {
	ctx, cancel := context.WithTimeout(context.Background(), sweepTimeout)
	defer cancel()
	n, err := s.removeExpired(ctx)
	// A database that is closed or down is no news; deliveries report that.
	if err != nil && s.db.PingContext(ctx) == nil {
		slog.Warn("idempotency: expired rows were not removed; trying again later", "error", wrap(err))
	}
	return err == nil && n == sweepRows
}

func (s *Store) removeExpired(ctx context.Context) (int, error) {
	type key struct {
		id        []byte
		namespace string
	}
	keys, err := query(ctx, s.db, s.expand("SELECT id, namespace FROM {table} WHERE purge_at <= {now} ORDER BY purge_at LIMIT ? {skip locked}"),
		[]any{sweepRows}, func(k *key) []any { return []any{&k.id, &k.namespace} })
	if err != nil {
		return 0, err
	}
	expired := map[string][]request{}
	for _, k := range keys {
		expired[k.namespace] = append(expired[k.namespace], request{id: append([]byte{}, k.id...)})
	}
	for namespace, rs := range expired {
		// A row may have been claimed again since. "+ 0" keeps the plan on the primary key.
		_, err := s.exec(ctx, stmt("{delete} FROM {table} {by key}").then(where(namespace, rs)).then(stmt("AND purge_at + 0 <= {now}")))
		if err != nil {
			return 0, err
		}
	}
	return len(keys), nil
}
