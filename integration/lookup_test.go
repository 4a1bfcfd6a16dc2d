package integration

import (
	"context"
	"crypto/rand"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/redisstore"
)

// lookUp fails the test if Lookup waits for anything that the test holds.
func (c connection) lookUp(t *testing.T, id string) idempotency.Record {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), hangLimit)
	defer cancel()
	record, err := c.store.(interface {
		Lookup(context.Context, string) (idempotency.Record, error)
	}).Lookup(ctx, id)
	noFault(t, err)
	return record
}

func TestLookupFollowsAMessageAndWaitsForNothing(t *testing.T) {
	t.Parallel()
	eachUsage(t, func(t *testing.T, u usage) {
		address, running := u.borrowAsAdvised(t), newGate(t)
		s := u.subscribe(t, address, 4)
		operator, g := u.connect(t, address, s.Namespace), s.guard()
		g.Lease = shortLease
		wantEqual(t, "a new id", operator.lookUp(t, "order"), idempotency.Record{})
		for failures := 1; failures <= 2; failures++ {
			wantErr(t, s.wrap(g, decline)(t.Context(), "order"), errDeclined)
			wantEqual(t, "a failed id", operator.lookUp(t, "order"), idempotency.Record{Failures: failures})
		}

		wait := meanwhile(t, func() { wantErr(t, s.wrap(g, running.hold)(t.Context(), "order"), nil) })
		running.await(t, 1)
		wantEqual(t, "a running id", operator.lookUp(t, "order"), idempotency.Record{Running: true, Failures: 2})
		if !u.tx || u.name != "sqlite" { // where a transaction holds the file, and renews nothing
			time.Sleep(shortLease + time.Second)
			wantEqual(t, "a renewed id", operator.lookUp(t, "order"), idempotency.Record{Running: true, Failures: 2})
		}
		running.open()
		wait()

		if u.redis == nil && u.name != "sqlite" {
			defer s.lockRow(t, address, "order")()
		}
		done := operator.lookUp(t, "order")
		wantEqual(t, "a done id", done, idempotency.Record{Done: true, Expires: done.Expires})
		if left := time.Until(done.Expires); (left - 24*time.Hour).Abs() > hangLimit {
			t.Errorf("the record expires in %v, want a day", left)
		}
	})
}

func TestLookupChangesNothing(t *testing.T) {
	eachAtOnce(t, func(t *testing.T, b backend) {
		_, address := b.borrow(t)
		namespace := rand.Text()
		c := b.connect(t, address, namespace)
		ids := []string{"done", "printed", formatLongID, "failed", "running", "lapsed", "absent"}
		dump := func() string {
			if b.redis == nil {
				var times string
				noFault(t, c.db.QueryRow("SELECT SUM(held_until) + SUM(purge_at) FROM idempotency_keys").Scan(&times))
				return dumpRecords(t, c.db, namespace) + times
			}
			var commands []redisstore.Command
			for _, id := range ids {
				const script = "return (redis.call('GET', KEYS[1]) or '') .. ' ' .. redis.call('PEXPIRETIME', KEYS[1])"
				commands = append(commands, redisstore.Command{Name: []string{"EVAL", script, "1"}, Key: "idempotency:" + namespace + ":" + id})
			}
			b.redisClient(t, address).Do(t.Context(), commands)
			return fmt.Sprint(commands)
		}
		writeFormat1(t, c)
		awaitCondition(t, "the lease lapses", func() bool { return !c.lookUp(t, "lapsed").Running })
		before, got := dump(), ""
		for _, id := range ids {
			r := c.lookUp(t, id)
			got += fmt.Sprintln(r.Done, r.Running, r.Failures)
		}
		wantEqual(t, "done, running and failures", got,
			strings.Repeat("true false 0\n", 3)+"false false 2\nfalse true 0\nfalse false 1\nfalse false 0\n")
		wantEqual(t, "records", dump(), before)
	})
}
