package fleet

import (
	"context"
	"errors"
	"time"

	"github.com/idempotency/idempotency/internal/model"
	"github.com/idempotency/idempotency/internal/remote"
)

// A transactor is a client whose store commits records with the handler's writes.
type transactor struct{ *client }

type transaction struct {
	owner  *process
	grants map[string]*grant
	call   *call // its items are the writes
	over   bool
}

type transactionKey struct{}

func transactionOf(ctx context.Context) *transaction {
	return ctx.Value(transactionKey{}).(*transaction)
}

func (a *account) locked() bool { return a.lock != nil && !a.lock.over && !a.lock.owner.dead() }

var (
	errConflict = errors.New("the transaction met another")
	errHungUp   = errors.New("the database hung up")
)

func (t transactor) Wrapped() (store, handler any) { return t.client, func() {} }

func (t transactor) Transact(ctx context.Context, spec remote.Transaction, handler func(context.Context) error) (err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	d := ctx.Value(deliveryKey{}).(*delivery)
	tx, r := &transaction{owner: t.process, grants: map[string]*grant{}}, t.dice("transaction", t.name, d.items[0].id)
	defer func() { tx.over, d.returned = true, time.Now() }()
	t.pause(r.upTo(t.latency), nil)
	if err := t.open(ctx, tx, spec, r); err != nil {
		t.trouble(0)
		return &remote.Trouble{Err: err}
	}
	t.unlocked(func() { err = handler(context.WithValue(ctx, transactionKey{}, tx)) })
	t.pause(r.upTo(t.latency), nil)
	if t.thaw(r); err == nil {
		err = t.commit(tx, spec, r)
	}
	t.log("%s ends the transaction of %v: %v", t.name, tx.call.items, err)
	var trouble *remote.Trouble
	if errors.As(err, &trouble) {
		if t.trouble(0); trouble.Disconnected {
			d.lostConnections++
		}
		if !trouble.Disconnected || d.lostConnections == 1 {
			return err
		}
	}
	if tx.call.err = err; err != nil {
		tx.call.finished = 0
	}
	t.judge(ctx, tx.call)
	return err
}

func (t transactor) open(ctx context.Context, tx *transaction, spec remote.Transaction, r dice) error {
	if t.thaw(r); ctx.Err() != nil || t.stormy() && r.percent(t.callFaults) {
		return errNetwork
	}
	for _, c := range spec.Claims {
		a := t.accounts[c.ID]
		grants := a.granted(c.Token)
		if t.require(len(grants) > 0, "%s begins a transaction for %s without a claim", t.name, c.ID); len(grants) == 0 {
			return errConflict
		}
		g := grants[len(grants)-1]
		if len(grants) == 1 { // or there is no telling which of them the worker has heard of
			tx.grants[c.ID] = g
			t.require(spec.Lock || t.maxAttempts == 0 || g.before.Suspicions() == 0, "%s may be parked while its transaction is open", c.ID)
		} else {
			a.untold = true
		}
		if spec.Lock {
			if a.locked() || t.record(c.ID).Done {
				return errConflict
			}
			a.lock = tx
		}
	}
	return nil
}

// commit lets the first one win.
func (t transactor) commit(tx *transaction, spec remote.Transaction, r dice) error {
	var what mishap
	if t.stormy() && r.percent(t.callFaults) {
		what = pick(r, refused, dropped, reset)
	}
	for _, c := range spec.Claims {
		if a := t.accounts[c.ID]; t.record(c.ID).Done || a.locked() && a.lock != tx {
			what = refused
		}
	}
	switch {
	case what == refused, t.dead():
		return &remote.Trouble{Err: errConflict}
	case what == dropped:
		return &remote.Trouble{Err: errHungUp, Disconnected: true}
	}
	for _, c := range spec.Claims {
		t.records.Edit(c.ID, func(r *model.Record) { *r = model.Record{Done: true, Fingerprint: c.Fingerprint} })
		t.accounts[c.ID].owner = nil
	}
	for _, it := range tx.call.items {
		if a := t.accounts[it.id]; a != nil {
			t.require(len(a.handled) == 0, "the writes of %v were committed twice", it)
			a.handled[it.body] = true
		}
	}
	if what == reset {
		return &remote.Trouble{Err: errNetwork}
	}
	return nil
}
