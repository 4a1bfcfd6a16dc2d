package remote

import (
	"context"
	"errors"
	"time"

	"github.com/idempotency/idempotency/internal/ledger"
)

// A Transactor is a store that commits its records with the handler's writes. This
// is all that it and a guard tell each other beyond the Claimer contract.
type Transactor interface {
	// Wrapped returns the user's own store and handler, by which consumers are told apart.
	Wrapped() (store, handler any)

	// Transact calls handler in a transaction, and commits it only if that records
	// all of the claims. It returns nil only for a confirmed commit.
	Transact(ctx context.Context, tx Transaction, handler func(context.Context) error) error
}

// A Transaction says what is to be committed.
type Transaction struct {
	Claims []Request

	// Lock asks for the records to be locked from the start, so that nobody can take
	// them over while the transaction is open.
	Lock bool

	Lease   time.Duration
	Timeout time.Duration // for a call to the store, as quick or slow as it is now
}

// A Trouble is a transaction's failure that is not the messages' fault.
type Trouble struct {
	Err          error
	Disconnected bool // which a message can cause, so it is excused once a delivery
}

func (t *Trouble) Error() string { return t.Err.Error() }

// A retry excuses the lapses that a claim finds when it is made again after a Trouble.
// Copies that wait for connections take a message from each other, and none has crashed.
type retry struct {
	begun   bool
	excused ledger.History // left out of the claim's stored, and taken back on release
	lapses  int            // that were stored before
}

// history counts lapsed claims. A transaction may have the pool's last connection, or
// be waiting for one, and then its lease cannot be renewed. So under a Transactor
// a lapse is only a suspicion, and they count as failures from the second on.
func (d *delivery) history(c *claim) ledger.History {
	if c.retry.begun {
		c.retry.excused = ledger.History(max(c.stored.Suspicions()-c.retry.lapses, 0))
		c.stored -= c.retry.excused
	}
	if lapses := ledger.History(c.stored.Suspicions()); d.Transactor != nil && lapses > 1 {
		return c.stored + lapses*ledger.Failure
	}
	return c.stored
}

func (d *delivery) transact(ctx context.Context, entries []*ledger.Entry, handler func(context.Context) error) (err error) {
	tx := Transaction{Lease: d.Lease, Timeout: d.calls.Timeout()}
	for _, e := range entries {
		if c := d.claims[e]; c != nil {
			tx.Claims = append(tx.Claims, Request{ID: e.ID, Token: c.token, Fingerprint: e.Fingerprint})
			// With the lock, another lapse is a real crash, and slow workers cannot
			// take a message from each other for ever.
			c.retry.begun, c.retry.lapses = true, c.stored.Suspicions()
			lapses := (c.stored + c.retry.excused).Suspicions()
			tx.Lock = tx.Lock || lapses > 1 || lapses == 1 && d.Limited
		}
	}
	err = d.Transactor.Transact(ctx, tx, func(ctx context.Context) error {
		defer func() { d.returned = time.Now() }()
		return handler(ctx)
	})
	var trouble *Trouble
	switch {
	case !errors.As(err, &trouble):
	case trouble.Disconnected && d.forgiven:
		err = trouble.Err
	default:
		d.forgiven = d.forgiven || trouble.Disconnected
		d.again(entries, trouble.Err)
		return ledger.ErrAgain
	}
	if err != nil && len(tx.Claims) > 0 && d.lease.age() > d.Lease/2 {
		d.lease.renew(ctx) // the connection is free now, and a hook may be about to need the claim
	}
	return err
}
