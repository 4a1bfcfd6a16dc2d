package integration

import (
	"context"
	"fmt"
	"sync"
	"testing"
	"time"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/sqlstore"
)

// lockRow holds the lock on an id's row from another session, as the transaction of an
// earlier release does, or an operator's.
func (s *subscriber) lockRow(t *testing.T, address, id string) (unlock func()) {
	literal := fmt.Sprintf("X'%x'", id)
	if s.driver != "mysql" {
		literal = "'" + id + "'"
	}
	tx, err := s.openDB(t, address).BeginTx(t.Context(), nil)
	noFault(t, err)
	var one int
	noFault(t, tx.QueryRow("SELECT 1 FROM idempotency_keys WHERE namespace = '"+s.Namespace+"' AND id = "+literal+" FOR UPDATE").Scan(&one))
	return func() { wantErr(t, tx.Rollback(), nil) }
}

// patientGuard gives up no call before the test does, so a stall shows as a hang.
func (s *subscriber) patientGuard() idempotency.Guard[string] {
	g := s.guard()
	g.Lease = time.Hour
	return g
}

// The copies would take every connection of the pool if they waited for the lock.
func TestCopiesOfALockedMessageStallNoOther(t *testing.T) {
	eachUsage(t, func(t *testing.T, u usage) {
		_, address := u.borrow(t)
		s, running, others := u.subscribe(t, address, 3), newGate(t), numbered("other", 100)
		handle := s.wrap(s.patientGuard(), func(ctx context.Context, id string) error {
			if id == "held" || id == "locked" {
				return running.hold(ctx, id)
			}
			return nil
		})
		// A worker of the first release leaves its lease to lapse, and relies on its lock.
		noFault(t, s.store.Claim(t.Context(), []idempotency.Claim{{ID: "locked", Token: 7}}, time.Millisecond))
		unlock := s.lockRow(t, address, "locked")
		copies := []string{"held", "held", "held", "held", "locked", "locked", "locked", "locked"}
		wait := meanwhile(t, func() { deliverAll(t, handle, len(copies), copies) })
		running.await(t, 1)

		deliverAll(t, handle, 8, others)
		wantEqual(t, "copies that got past", len(running.arrivals), 0)
		running.open()
		unlock()
		wait()
		s.wantOnce(t, address, append(others, copies...)...)
	}, sqlServers...)
}

func TestReleasesThatCannotGetTheirRowsStallNoOther(t *testing.T) {
	eachUsage(t, func(t *testing.T, u usage) {
		_, address := u.borrow(t)
		s, running := u.subscribe(t, address, 4), newGate(t)
		stuck, others := numbered("stuck", 4), numbered("other", 100)
		var attempts sync.Map
		g := s.patientGuard()
		g.Observe = func(_ context.Context, e idempotency.Event) { attempts.Store(e.Key, e.Attempt) }
		handle := s.wrap(g, func(ctx context.Context, id string) error {
			if running.opened.Err() != nil {
				return nil
			}
			_ = running.hold(ctx, id)
			return errOrderFailed
		})
		wait := meanwhile(t, func() {
			atOnce(len(stuck), func(i int) { wantErr(t, handle(t.Context(), stuck[i]), errOrderFailed) })
		})
		running.await(t, len(stuck))
		var unlocks []func()
		for _, id := range stuck {
			unlocks = append(unlocks, s.lockRow(t, address, id))
		}
		running.open()

		deliverAll(t, handle, 8, others)
		for _, unlock := range unlocks {
			unlock()
		}
		wait()
		deliverAll(t, handle, 1, stuck) // the releases have landed, or this would wait an hour
		for _, id := range stuck {
			attempt, _ := attempts.Load(id)
			wantEqual(t, "attempt at "+id, attempt, 2)
		}
		s.wantOnce(t, address, append(others, stuck...)...)
	}, sqlServers...)
}

// InnoDB locks the gaps between rows too, where New's test records have to go.
func TestNewOutlastsAPassingLock(t *testing.T) {
	each(t, func(t *testing.T, b backend) {
		_, address := b.borrow(t)
		db, opts := b.openDB(t, address), &sqlstore.Options{Table: "passing_lock"}
		_, err := sqlstore.New(t.Context(), db, b.dialect, "billing", opts)
		noFault(t, err)
		tx, err := db.Begin()
		noFault(t, err)
		_, err = tx.Exec("DELETE FROM passing_lock")
		noFault(t, err)
		time.AfterFunc(200*time.Millisecond, func() { _ = tx.Rollback() })
		_, err = sqlstore.New(t.Context(), db, b.dialect, "billing", opts)
		noFault(t, err)
	}, "mariadb")
}
