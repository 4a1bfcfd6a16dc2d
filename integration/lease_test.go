package integration

import (
	"context"
	"sync/atomic"
	"testing"
	"time"
	"unsafe"
)

// shortLease leaves a renewal over three seconds to get through a loaded machine.
const shortLease = 5 * time.Second

func TestHandlerOutlastsFiveLeases(t *testing.T) {
	t.Parallel()
	eachAtOnce(t, func(t *testing.T, b backend) {
		gs := b.replicaGuards(t, b.borrowAsAdvised(t), 3)
		var runs atomic.Int64
		atOnce(len(gs), func(i int) {
			gs[i].Lease = shortLease
			wantErr(t, gs[i].Wrap(func(ctx context.Context, _ string) error {
				runs.Add(1)
				time.Sleep(5 * shortLease)
				return context.Cause(ctx)
			})(t.Context(), "slow"), nil)
		})
		wantEqual(t, "runs", runs.Load(), 1)
	})
}

func TestDrainingHandlerKeepsItsClaim(t *testing.T) {
	t.Parallel()
	eachUsage(t, func(t *testing.T, u usage) {
		address, draining := u.borrowAsAdvised(t), newGate(t)
		s := u.subscribe(t, address, 4)
		owner, other := s.guard(), u.connect(t, address, s.Namespace).guard()
		owner.Lease, other.Wait = shortLease, hangLimit
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		waitForOwner := meanwhile(t, func() { wantErr(t, s.wrap(owner, draining.hold)(ctx, "order"), nil) })
		draining.await(t, 1)
		cancel()
		time.AfterFunc(5*shortLease, draining.open)

		var copies runCounter
		wantErr(t, other.Wrap(copies.handle)(t.Context(), "order"), nil)
		waitForOwner()
		wantEqual(t, "runs of the copy", copies.Load(), 0)
		s.wantOnce(t, address, "order")
	})
}

// Some frameworks hand out strings over a buffer that they go on to use for the next message.
func TestIDIsRecordedAsItArrived(t *testing.T) {
	eachAtOnce(t, func(t *testing.T, b backend) {
		address := b.borrowAsAdvised(t)
		runAtOnce(t, b.usages(), func(t *testing.T, u usage) {
			s, buffer := u.subscribe(t, address, 4), []byte("first")
			wantErr(t, s.wrap(s.guard(), func(context.Context, string) error {
				copy(buffer, "other")
				return nil
			})(t.Context(), unsafe.String(&buffer[0], len(buffer))), nil)
			wantSeen(t, s.store, "first", true)
			wantSeen(t, s.store, "other", false)
		})
	})
}
