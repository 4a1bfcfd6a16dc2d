package integration

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/idempotency/idempotency"
)

func (r *txRig) mixedBatch(t *testing.T) {
	var calls [][]string
	ms := txMessages(4)
	a, b, done, keyless := ms[0], ms[1], ms[2], ":"+ms[3]
	consume := r.one.wrap(r.one.guard(), r.writeThen(func(c *txCall) error { calls = append(calls, c.messages); return nil }))
	r.deliver(t, done)
	for _, batch := range [][]string{nil, {done, done}, {b, keyless, done, a, b, keyless, a}} {
		n, err := consume(t.Context(), batch)
		wantErr(t, err, nil)
		wantEqual(t, "finished", n, len(batch))
	}
	wantEqual(t, "calls", fmt.Sprint(calls), fmt.Sprint([][]string{{b, keyless, a, keyless}}))
	r.wantRows(t, 1, a, b, done)
	r.wantRows(t, 2, keyless)
}

func (r *txRig) oppositeBatches(t *testing.T) {
	messages, replicas := txMessages(40), r.replicas(t, r.write)
	atOnce(4, func(i int) {
		batch := slices.Clone(messages[i/2*10:][:30])
		if i%2 == 1 {
			slices.Reverse(batch)
		}
		wantErr(t, replicas[i%2].deliver(t.Context(), batch...), nil)
	})
	r.wantRows(t, 1, messages...)
}

func (r *txRig) halving(t *testing.T) {
	const at = 7
	unique := r.newTable(t, "n INT PRIMARY KEY", "(1)")
	for name, fail := range map[string]txHandler{
		"an error":           declineCall,
		"a failed statement": func(c *txCall) error { return c.exec("INSERT INTO " + unique + " VALUES (1)") },
	} {
		t.Run(name, func(t *testing.T) {
			var parked []string
			messages, g, alone := txMessages(10), r.one.guard(), 0
			bad := messages[at]
			g.MaxAttempts, g.DeadLetter = 3, func(_ context.Context, m string, _ error) error { parked = append(parked, m); return nil }
			consume := r.one.wrap(g, r.writeThen(func(c *txCall) error {
				if !slices.Contains(c.messages, bad) {
					return nil
				} else if len(c.messages) == 1 {
					alone++
				}
				return fail(c)
			}))
			for delivery := 1; delivery < g.MaxAttempts; delivery++ {
				n, err := consume(t.Context(), messages)
				if n != at || err == nil || idempotency.Permanent(err) {
					t.Errorf("got %d, %v; want %d and the handler's error", n, err, at)
				}
				wantEqual(t, "runs of the bad message alone", alone, delivery)
				r.wantRows(t, 1, messages[:at]...)
				r.wantRows(t, 0, messages[at:]...)
				r.wantRecord(t, idempotency.Record{Failures: delivery}, bad)
				r.wantRecord(t, idempotency.Record{}, messages[at+1:]...)
			}
			wantErr(t, consume.deliver(t.Context(), messages...), nil)
			wantEqual(t, "parked", strings.Join(parked, " "), bad)
			r.wantRows(t, 1, slices.Delete(messages, at, at+1)...)
			r.wantRows(t, 0, bad)
		})
	}
}

// Its ids and fingerprints are more than the 65,535 parameters that a statement may have.
func TestTransactionOfAHugeBatch(t *testing.T) {
	const size = 33_000
	eachAtOnce(t, func(t *testing.T, b backend) {
		wrapper := txWrapper{batch: true, in: b.driver == "pgx"}
		r := txRig{txDatabase: startTxDatabase(t, b), txWrapper: wrapper, poolSize: 16}.open(t)
		messages, g, calls := txMessages(size), r.one.guard(), 0
		g.Fingerprint = func(m string) string { return m }
		batch := slices.Concat(messages, []string{":no key"}, messages[:100])
		n, err := r.one.wrap(g, r.writeThen(func(*txCall) error { calls++; return nil }))(t.Context(), batch)
		wantErr(t, err, nil)
		wantEqual(t, "finished", n, len(batch))
		wantEqual(t, "calls", calls, 1)
		wantEqual(t, "rows", countRows(t, r.admin, string(r.ledger)), size+1)
		wantEqual(t, "records", countRows(t, r.admin, r.table+" WHERE namespace = 'billing' AND state = 'done' AND fingerprint = id"), size)
	}, sqlBackends...)
}
