package sqlstore

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/setup"
)

// Claim implements [idempotency.Claimer].
func (s *Store) Claim(ctx context.Context, claims []idempotency.Claim, lease time.Duration) error {
	s.sweepIfDue(len(claims))
	rs := requests(claims)
	if err := s.claim(ctx, rs, setup.Millis(lease)); err != nil {
		return wrap(err, claims...)
	}
	for _, r := range rs {
		switch {
		case r.Err != nil:
			r.State = 0
		case r.owned() && r.locked == nil:
			r.State, r.Tally = idempotency.Acquired, r.row.tally
		case r.done():
			r.State, r.Fingerprint = idempotency.Done, string(r.row.fingerprint)
		default: // also a row that is locked, or was written after the read began
			r.State = idempotency.Running
		}
	}
	return nil
}

func (s *Store) claim(ctx context.Context, rs []*request, lease int64) error {
	if err := s.insert(ctx, rs, lease); err != nil {
		return err
	}
	// A claim sent twice finds itself, and may have less than a lease left.
	if err := s.extend(ctx, filter(rs, func(r *request) bool { return r.owned() && r.row.heldFor < lease }), lease); err != nil {
		return err
	}
	if err := s.addHeartbeats(ctx, rs); err != nil {
		return err
	}
	return s.takeOver(ctx, filter(rs, (*request).free), lease)
}

// insert makes the rows that are missing, and reads the others.
func (s *Store) insert(ctx context.Context, rs []*request, lease int64) error {
	c := change{needed: (*request).missing, returns: s.dialect.claim != nil}
	if c.returns {
		c.statement = func(rs []*request) statement { return s.dialect.claim(s, rs, lease) }
		return s.write(ctx, rs, c)
	}
	if err := s.read(ctx, rs, ""); err != nil {
		return err
	}
	c.statement = func(rs []*request) statement { return stmt("{insert if new}").then(s.intoOpen(rs, lease)) }
	c.result = func(r *request) row { return row{state: "open", token: r.Token, tally: r.Add, heldFor: lease} }
	return s.write(ctx, filter(rs, c.needed), c)
}

// intoOpen and intoDone are the part of an INSERT that gives a row to each of rs.
func (s *Store) intoOpen(rs []*request, lease int64) statement {
	return stmt("INTO {table} " + allColumns + " VALUES").then(list(rs, "(?, ?, ?, NULL, ?, 1, 'open', {now} + ?, {now} + ?)", ", ",
		func(r *request) []any { return []any{r.id, r.Token, r.Add, s.namespace, lease, lease + s.retention} }))
}

func (s *Store) intoDone(rs []*request) statement {
	return stmt("INTO {table} " + allColumns + " VALUES").then(list(rs, "(?, 0, 0, ?, ?, 1, 'done', {now} + ?, {now} + ?)", ", ",
		func(r *request) []any {
			return []any{r.id, []byte(r.Fingerprint), s.namespace, s.retention, s.retention}
		}))
}

func (s *Store) takeOver(ctx context.Context, rs []*request, lease int64) error {
	// A transaction may hold its row by a lock, whatever its lease.
	if err := s.read(ctx, rs, "{skip locked}"); err != nil {
		return err
	}
	return s.write(ctx, filter(rs, (*request).free), change{needed: (*request).free, statement: func(rs []*request) statement {
		// MySQL assigns from left to right, so the tally must come before purge_at.
		return s.update(rs, stmt("tally = "+liveTally+" +").then(perID(rs, addOf)).then(stmt(", token =")).then(perID(rs, tokenOf)).
			then(stmt(", state = 'open', fingerprint = NULL,")).then(s.holdFor(lease))).
			then(stmt("AND format = 1 AND held_until <= {now} AND token <>")).then(perID(rs, tokenOf))
	}})
}

func addOf(r *request) int64   { return r.Add }
func tokenOf(r *request) int64 { return r.Token }

func (s *Store) holdFor(lease int64) statement {
	return stmt("held_until = {now} + ?, purge_at = {now} + ?", lease, lease+s.retention)
}

func (s *Store) update(rs []*request, set statement) statement {
	return stmt("{no wait} UPDATE {table} {by key} SET").then(set).then(stmt("WHERE")).then(these(s.namespace, rs)).then(stmt("{and no wait}"))
}

// stillOwned is the rest of a condition, for the rows that rs own.
func stillOwned(rs []*request) statement {
	return stmt("AND " + isOpen + " AND token =").then(perID(rs, tokenOf))
}

// extend starts a new lease on the rows that rs own.
func (s *Store) extend(ctx context.Context, rs []*request, lease int64) error {
	return s.write(ctx, rs, change{
		statement: func(rs []*request) statement { return s.update(rs, s.holdFor(lease)).then(stillOwned(rs)) },
		needed:    (*request).owned,
		result:    func(r *request) row { return row{state: "open", token: r.Token, tally: r.row.tally, heldFor: lease} },
		rare:      true,
	})
}

// Renew implements [idempotency.Claimer].
func (s *Store) Renew(ctx context.Context, claims []idempotency.Claim, lease time.Duration) error {
	rs := requests(claims)
	err := s.extend(ctx, rs, setup.Millis(lease))
	for _, r := range rs {
		if r.State = idempotency.Lost; r.locked != nil {
			r.State, r.Err = 0, wrap(r.locked, *r.Claim)
		} else if r.owned() {
			r.State = idempotency.Acquired
		}
	}
	return wrap(err, claims...)
}

var errNotWritten = errors.New("the database accepted a write and did not make it")

// Finish implements [idempotency.Claimer].
func (s *Store) Finish(ctx context.Context, claims []idempotency.Claim) error {
	rs, succeeded := requests(claims), func(r *request) bool { return r.State == idempotency.Done }
	err := s.record(ctx, filter(rs, succeeded))
	if err == nil {
		err = s.release(ctx, filter(rs, func(r *request) bool { return !succeeded(r) }))
	}
	for _, r := range rs {
		if err == nil && r.Err == nil && (r.locked != nil || succeeded(r) && r.row.state != "done" || !succeeded(r) && r.owned()) {
			r.Err = wrap(cmp.Or(r.locked, errNotWritten), *r.Claim)
		}
	}
	return wrap(err, claims...)
}

func (s *Store) record(ctx context.Context, rs []*request) error {
	return s.write(ctx, rs, change{
		statement: func(rs []*request) statement { return s.dialect.record(s, rs) },
		needed:    func(*request) bool { return true },
		result:    func(*request) row { return row{state: "done"} },
	})
}

func (s *Store) release(ctx context.Context, rs []*request) error {
	return s.write(ctx, rs, change{
		statement: func(rs []*request) statement {
			return s.update(rs, stmt("token = 0, held_until = 0, purge_at = {now} + ?, tally = tally +", s.retention).then(perID(rs, addOf))).then(stillOwned(rs))
		},
		needed: (*request).owned,
		result: func(*request) row { return row{} },
		rare:   true,
	})
}
