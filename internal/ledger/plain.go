package ledger

import (
	"context"
	"strings"
	"time"

	"github.com/idempotency/idempotency/internal/backoff"
	"github.com/idempotency/idempotency/internal/detach"
)

// Plain is the ledger of a store that has records and no claims. It asks once, and
// holds copies back with a ledger in memory, which never gets a record.
type Plain struct {
	Ledger
	Store interface {
		Seen(ctx context.Context, id string) (bool, error)
		Remember(ctx context.Context, id string) error
	}
	Timeout time.Duration // of one call of Remember
}

// Acquire implements Ledger.
func (p *Plain) Acquire(ctx context.Context, entries []*Entry, patience *backoff.Timer) {
	for i, e := range entries {
		if p.Ledger.Acquire(ctx, entries[i:i+1], patience); e.State != Acquired {
			continue
		}
		switch seen, err := p.seen(ctx, e.ID); {
		case err != nil:
			p.Ledger.Release(ctx, entries[i:i+1])
			e.State, e.Err = Unavailable, err
			return
		case seen:
			p.Ledger.Release(ctx, entries[i:i+1])
			e.State = Done
		}
	}
}

// seen keeps to the delivery's deadline, even if the store ignores its context.
func (p *Plain) seen(ctx context.Context, id string) (bool, error) {
	var seen bool
	ask := func() (err error) {
		seen, err = p.Store.Seen(ctx, id)
		return err
	}
	overtime := Overtime(ctx, time.Time{})
	if overtime == nil {
		err := detach.Call(ask)
		return seen, err
	}
	select {
	case err := <-detach.Go(ask):
		return seen, err
	case <-overtime:
		return false, ErrOvertime
	}
}

// Release implements Ledger.
func (p *Plain) Release(ctx context.Context, entries []*Entry) {
	overtime, late := Overtime(ctx, time.Now()), false
	for _, e := range entries {
		own := *e // for work that may outlast the delivery
		if e.State = Unknown; e.End != Succeeded {
			p.Ledger.Release(ctx, []*Entry{&own})
			continue
		}
		record := func() error { return p.record(ctx, &own) }
		if e.State = Done; overtime == nil {
			e.Err = detach.Call(record)
			continue
		}
		result := detach.Go(record)
		if e.Err = ErrOvertime; !late {
			select {
			case e.Err = <-result:
			case <-overtime:
				late = true
			}
		}
	}
}

func (p *Plain) record(ctx context.Context, e *Entry) error {
	e.End = Parked // which clears the failures and makes no record
	defer p.Ledger.Release(ctx, []*Entry{e})
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), p.Timeout)
	defer cancel()
	return p.Store.Remember(ctx, strings.Clone(e.ID)) // which may keep it, and should not keep its neighbours
}
