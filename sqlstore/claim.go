package sqlstore

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/setup"
	"github.com/idempotency/idempotency/internal/short"
)

// A row of format 1 is 'open' or 'done'. Either kind holds its id until
// held_until: the end of the lease or of the retention. After purge_at it
// counts for nothing and is removed. Times are the server's, in Unix milliseconds.
//
// Every step reads before it writes, and writes only rows that it can take or
// that it owns. So none waits for a row that a WrapTx handler has locked.
const (
	allColumns  = "(id, token, tally, fingerprint, namespace, format, state, held_until, purge_at)"
	readColumns = "id, format, state, token, tally, fingerprint, held_until - {now}"
	nowDone     = "format = 1, state = 'done', token = 0, tally = 0"
)

type row struct {
	id, fingerprint      []byte
	state                string
	format, token, tally int64
	heldFor              int64
}

func (r *row) fields() []any {
	return []any{&r.id, &r.format, &r.state, &r.token, &r.tally, &r.fingerprint, &r.heldFor}
}

// A request is a claim, and its row as last read: nil if there is none.
type request struct {
	*idempotency.Claim
	id  []byte
	row *row
}

// requests sorts by id, so that concurrent statements lock rows in one order.
func requests(claims []idempotency.Claim) []request {
	rs := make([]request, len(claims))
	for i := range claims {
		rs[i] = request{Claim: &claims[i], id: []byte(short.Form(claims[i].ID))}
	}
	slices.SortFunc(rs, func(a, b request) int { return bytes.Compare(a.id, b.id) })
	return rs
}

func (r request) known() bool { return r.row != nil && r.Err == nil }
func (r request) owned() bool { return r.known() && r.row.state == "open" && r.row.token == r.Token }
func (r request) done() bool  { return r.known() && r.row.state == "done" && r.row.heldFor > 0 }
func (r request) free() bool  { return r.known() && r.row.heldFor <= 0 && !r.owned() }

func filter(rs []request, keep func(request) bool) (kept []request) {
	for i, r := range rs {
		if keep(r) {
			kept = append(slices.Grow(kept, len(rs)-i), r)
		}
	}
	return kept
}

// read sets the row of each request.
func (s *Store) read(ctx context.Context, rs []request, locking string) error {
	st := stmt("SELECT " + readColumns + " FROM {table} {by key}").then(where(s.namespace, rs))
	return s.readSQL(ctx, rs, s.expand(st.text+locking), st.args)
}

func (s *Store) readSQL(ctx context.Context, rs []request, text string, args []any) error {
	rows, err := query(ctx, s.db, text, args, (*row).fields)
	if err != nil {
		return err
	}
	for i := range rs {
		rs[i].row = nil
	}
	for i := range rows {
		row := &rows[i]
		at, ok := slices.BinarySearchFunc(rs, row.id, func(r request, id []byte) int { return bytes.Compare(r.id, id) })
		if !ok || rs[at].row != nil {
			return errors.New("the table does not keep ids exact and unique; create it with the statements of Schema")
		}
		if rs[at].row = row; row.format != 1 || row.state != "open" && row.state != "done" {
			rs[at].Err = wrap(fmt.Errorf("the id %q has a record of unknown format %d and state %q, perhaps from a newer release", row.id, row.format, row.state))
		}
	}
	return nil
}

// Claim implements [idempotency.Claimer].
func (s *Store) Claim(ctx context.Context, claims []idempotency.Claim, lease time.Duration) error {
	if len(claims) == 0 {
		return nil
	}
	s.sweepIfDue()
	return wrap(s.claim(ctx, requests(claims), setup.Millis(lease)))
}

func (s *Store) claim(ctx context.Context, rs []request, lease int64) error {
	insert := s.insert
	if s.dialect == Postgres {
		insert = s.insertPostgres
	}
	if err := insert(ctx, rs, lease); err != nil {
		return err
	}
	answer(rs)
	// A claim sent twice finds itself, with less than a lease left.
	if again := filter(rs, func(r request) bool { return r.owned() && r.row.heldFor < lease }); len(again) > 0 {
		if err := s.extend(ctx, again, lease); err != nil {
			return err
		}
		answer(again)
	}
	if free := filter(rs, request.free); len(free) > 0 {
		return s.takeOver(ctx, free, lease)
	}
	return nil
}

// answer takes a missing row as busy: it was locked, or written after the read began.
func answer(rs []request) {
	for _, r := range rs {
		switch {
		case r.Err != nil:
			r.State = 0
		case r.owned():
			r.State, r.Tally = idempotency.Acquired, r.row.tally
		case r.done():
			r.State, r.Fingerprint = idempotency.Done, string(r.row.fingerprint)
		default:
			r.State = idempotency.Running
		}
	}
}

// insert reads the rows of rs, having made those that were missing.
func (s *Store) insert(ctx context.Context, rs []request, lease int64) error {
	if err := s.read(ctx, rs, ""); err != nil {
		return err
	}
	missing := filter(rs, func(r request) bool { return r.row == nil })
	if len(missing) == 0 {
		return nil
	}
	n, err := s.exec(ctx, stmt("{insert if new}").then(
		s.into(missing, "'open'", lease, lease+s.retention, func(r request) []any { return []any{r.id, r.Token, r.Add, nil} })))
	if err != nil {
		return err
	}
	return s.afterInsert(ctx, rs, n == len(missing), lease)
}

// into is the part of an INSERT that gives a row to each of rs. own returns the
// first four of allColumns: a row's id, token, tally and fingerprint.
func (s *Store) into(rs []request, state string, heldFor, keptFor int64, own func(request) []any) statement {
	const into = "INTO {table} " + allColumns
	shared := stmt("?, 1, "+state+", {now} + ?, {now} + ?", s.namespace, heldFor, keptFor)
	if s.dialect == SQLite && len(rs) > 1 { // which would spend a third of the time compiling each row's clock
		return stmt(into + " SELECT *,").then(shared).then(stmt("FROM (VALUES")).then(list(rs, "(?, ?, ?, ?)", ", ", own)).then(stmt(") WHERE true"))
	}
	return stmt(into + " VALUES").then(list(rs, "(?, ?, ?, ?, "+shared.text+")", ", ", func(r request) []any { return append(own(r), shared.args...) }))
}

// afterInsert sets the missing rows of rs, without reading them if all were made.
func (s *Store) afterInsert(ctx context.Context, rs []request, all bool, lease int64) error {
	if !all {
		return s.read(ctx, rs, "")
	}
	made := make([]row, len(rs))
	for i, r := range rs {
		if r.row == nil {
			made[i], rs[i].row = row{state: "open", token: r.Token, tally: r.Add, heldFor: lease}, &made[i]
		}
	}
	return nil
}

func (s *Store) takeOver(ctx context.Context, rs []request, lease int64) error {
	// A WrapTx handler that outlasts its lease still holds its row, by a lock.
	if err := s.read(ctx, rs, " {skip locked}"); err != nil {
		return err
	}
	if rs = filter(rs, request.free); len(rs) == 0 {
		return nil
	}
	// MySQL assigns from left to right, so the tally must come before purge_at.
	_, err := s.exec(ctx, stmt("UPDATE {table} {by key} SET tally = CASE WHEN purge_at > {now} THEN tally ELSE 0 END +").
		then(perID(rs, func(r request) int64 { return r.Add })).
		then(stmt(", token =")).then(perID(rs, func(r request) int64 { return r.Token })).
		then(stmt(", state = 'open', fingerprint = NULL,")).then(s.holdFor(lease)).
		then(where(s.namespace, rs)).then(in("AND format = 1 AND held_until <= {now} AND NOT token", rs, tokenOf)))
	if err == nil {
		err = s.read(ctx, rs, "")
	}
	answer(rs)
	return err
}

func (s *Store) holdFor(lease int64) statement {
	return stmt("held_until = {now} + ?, purge_at = {now} + ?", lease, lease+s.retention)
}

// updateOwned changes the rows that rs still own.
func (s *Store) updateOwned(ctx context.Context, rs []request, set statement) (int, error) {
	return s.exec(ctx, stmt("UPDATE {table} {by key} SET").then(set).
		then(where(s.namespace, rs)).then(in("AND format = 1 AND state = 'open' AND token", rs, tokenOf)))
}

// extend starts a new lease on rs, which were owned when they were read.
func (s *Store) extend(ctx context.Context, rs []request, lease int64) error {
	n, err := s.updateOwned(ctx, rs, s.holdFor(lease))
	if err != nil || n == len(rs) {
		return err
	}
	return s.read(ctx, rs, "") // some were lost, or MySQL did not count an unchanged row
}

// Renew implements [idempotency.Claimer].
func (s *Store) Renew(ctx context.Context, claims []idempotency.Claim, lease time.Duration) error {
	rs := requests(claims)
	for _, r := range rs {
		r.State = idempotency.Lost
	}
	rs, err := s.stillOwned(ctx, rs)
	if len(rs) > 0 {
		err = s.extend(ctx, rs, setup.Millis(lease))
	}
	for _, r := range filter(rs, request.owned) {
		r.State = idempotency.Acquired
	}
	return wrap(err)
}

func (s *Store) stillOwned(ctx context.Context, rs []request) ([]request, error) {
	if len(rs) == 0 {
		return nil, nil
	}
	if err := s.read(ctx, rs, ""); err != nil {
		return nil, err
	}
	return filter(rs, request.owned), nil
}

// Finish implements [idempotency.Claimer].
func (s *Store) Finish(ctx context.Context, claims []idempotency.Claim) error {
	rs := requests(claims)
	if done := filter(rs, func(r request) bool { return r.State == idempotency.Done }); len(done) > 0 {
		if err := s.record(ctx, done); err != nil {
			return wrap(err)
		}
	}
	return s.release(ctx, rs)
}

func (s *Store) record(ctx context.Context, rs []request) error {
	if s.dialect == Postgres {
		return s.recordPostgres(ctx, rs)
	}
	_, err := s.exec(ctx, stmt("INSERT").then(
		s.into(rs, "'done'", s.retention, s.retention, func(r request) []any { return []any{r.id, 0, 0, []byte(r.Fingerprint)} })).
		then(stmt("{or else update}, "+nowDone)))
	return err
}

// release frees the ids of those in rs that are not done.
func (s *Store) release(ctx context.Context, rs []request) error {
	rs, err := s.stillOwned(ctx, filter(rs, func(r request) bool { return r.State != idempotency.Done }))
	if len(rs) > 0 {
		_, err = s.updateOwned(ctx, rs, stmt("token = 0, held_until = 0, purge_at = {now} + ?, tally = tally +", s.retention).
			then(perID(rs, func(r request) int64 { return r.Add })))
	}
	return wrap(err)
}
