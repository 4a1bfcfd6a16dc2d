package sqlstore

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/short"
)

// A row of format 1 is 'open' or 'done'. Either kind holds its id until
// held_until: the end of the lease or of the retention. After purge_at it
// counts for nothing and is removed. Times are the server's, in Unix milliseconds.
const (
	allColumns  = "(id, token, tally, fingerprint, namespace, format, state, held_until, purge_at)"
	readColumns = "id, format, state, token, " + liveTally + ", fingerprint, held_until - {now}"
	liveTally   = "CASE WHEN purge_at > {now} THEN tally ELSE 0 END"
	isOpen      = "format = 1 AND state = 'open'"
	released    = isOpen + " AND held_until = 0"
	nowDone     = "format = 1, state = 'done', token = 0, tally = 0"
)

type row struct {
	id, fingerprint      []byte
	state                string // "" if there is no row
	format, token, tally int64
	heldFor              int64
}

func (r *row) fields() []any {
	return []any{&r.id, &r.format, &r.state, &r.token, &r.tally, &r.fingerprint, &r.heldFor}
}

// A request is a claim, and its row as last known.
type request struct {
	*idempotency.Claim
	id     []byte
	row    row
	locked error // why the row could not be written
}

// requests sorts by id, so that concurrent statements lock rows in one order.
func requests(claims []idempotency.Claim) []*request {
	all, rs := make([]request, len(claims)), make([]*request, len(claims))
	for i := range claims {
		all[i].Claim, all[i].id, rs[i] = &claims[i], []byte(short.Form(claims[i].ID)), &all[i]
	}
	slices.SortFunc(rs, func(a, b *request) int { return bytes.Compare(a.id, b.id) })
	return rs
}

func (r *request) missing() bool { return r.row.state == "" && r.Err == nil }
func (r *request) open() bool    { return r.row.state == "open" && r.Err == nil }
func (r *request) owned() bool   { return r.open() && r.row.token == r.Token }
func (r *request) done() bool    { return r.row.state == "done" && r.Err == nil && r.row.heldFor > 0 }
func (r *request) running() bool { return r.open() && r.row.heldFor > 0 }
func (r *request) free() bool {
	return r.row.state != "" && r.Err == nil && r.row.heldFor <= 0 && !r.owned()
}

func filter(rs []*request, keep func(*request) bool) (kept []*request) {
	for _, r := range rs {
		if keep(r) {
			kept = append(kept, r)
		}
	}
	return kept
}

// read sets the row of each request.
func (s *Store) read(ctx context.Context, rs []*request, locking string) error {
	if len(rs) == 0 {
		return nil
	}
	return s.scan(ctx, rs, stmt("SELECT "+readColumns+" FROM {table} {by key} WHERE").then(these(s.namespace, rs)).then(stmt(locking)))
}

var errInexact = errors.New("the table does not keep ids exact and unique in each namespace; create it with the statements of Schema")

func (s *Store) scan(ctx context.Context, rs []*request, st statement) error {
	rows, err := query(ctx, s.table, st, (*row).fields)
	if err != nil {
		return err
	}
	for _, r := range rs {
		r.row = row{}
	}
	for _, row := range rows {
		at, ok := slices.BinarySearchFunc(rs, row.id, func(r *request, id []byte) int { return bytes.Compare(r.id, id) })
		if !ok || rs[at].row.id != nil {
			return errInexact
		}
		if rs[at].row = row; row.format != 1 || row.state != "open" && row.state != "done" {
			rs[at].Err = fmt.Errorf("sqlstore: the id %q has a record of unknown format %d and state %q, perhaps from a newer release", row.id, row.format, row.state)
		}
	}
	return nil
}

// A change is one statement for any number of rows.
type change struct {
	statement func([]*request) statement
	needed    func(*request) bool // given the row as it was just read
	result    func(*request) row  // if the statement counts every row; nil to read it back
	returns   bool                // the statement returns the rows
	rare      bool                // so even one row is worth a round trip to probe its lock
}

// write makes a change and leaves each request with its row. It waits for no lock: it
// narrows the change down to the rows that are locked, and marks those.
func (s *Store) write(ctx context.Context, rs []*request, c change) error {
	if len(rs) == 0 {
		return nil
	}
	return s.writePart(ctx, rs, c, len(rs) > 1 || c.rare)
}

func (s *Store) writePart(ctx context.Context, rs []*request, c change, probe bool) (err error) {
	if probe && s.dialect.lockProbe != "" {
		err = s.read(ctx, rs, s.dialect.lockProbe)
	}
	if err == nil {
		err = s.apply(ctx, rs, c)
	}
	if causeOf(err) != locked {
		return err
	}
	if err := s.read(ctx, rs, ""); err != nil {
		return err
	}
	left := filter(rs, c.needed)
	if len(rs) == 1 && len(left) == 1 {
		rs[0].locked = err
		return nil
	}
	for part := range slices.Chunk(left, min(max(len(left), 1), len(rs)/2+len(rs)%2)) {
		if err := s.writePart(ctx, part, c, probe); err != nil {
			return err
		}
	}
	return nil
}

func (s *Store) apply(ctx context.Context, rs []*request, c change) error {
	if c.returns {
		return s.scan(ctx, rs, c.statement(rs))
	}
	n, err := s.exec(ctx, c.statement(rs))
	if err != nil {
		return err
	} else if n < int64(len(rs)) || c.result == nil {
		return s.read(ctx, rs, "")
	}
	for _, r := range rs {
		r.row = c.result(r)
	}
	return nil
}

// A transaction fails if the row that it is going to write is renewed meanwhile. So its
// lease is kept in a heartbeat: a done record of its token, in a namespace that no
// user can name.
const heartbeats = "~heartbeat"

func heartbeatsOf(rs []*request, token func(*request) int64) ([]idempotency.Claim, []*request) {
	beats := make([]idempotency.Claim, len(rs))
	for i, r := range rs {
		beats[i] = idempotency.Claim{ID: strconv.FormatInt(token(r), 10), State: idempotency.Done}
	}
	return beats, slices.CompactFunc(requests(beats), func(a, b *request) bool { return a.ID == b.ID })
}

// addHeartbeats extends the leases of those rows that have lapsed only in appearance.
func (t *table) addHeartbeats(ctx context.Context, rs []*request) error {
	rs = filter(rs, func(r *request) bool { return r.open() && r.free() && r.row.token != 0 })
	asked, beats := heartbeatsOf(rs, func(r *request) int64 { return r.row.token })
	err := t.store(heartbeats, 0).read(ctx, beats, "")
	heldFor := map[string]int64{}
	for _, beat := range beats {
		heldFor[beat.ID] = beat.row.heldFor
	}
	for i, r := range rs {
		r.row.heldFor = heldFor[asked[i].ID]
	}
	return err
}
