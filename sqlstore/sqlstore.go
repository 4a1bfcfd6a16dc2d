// Package sqlstore keeps a consumer's record in PostgreSQL, MySQL, MariaDB or
// SQLite, shared by any number of processes. You bring the driver.
//
//	store, err := sqlstore.New(ctx, db, sqlstore.Postgres, "billing", nil)
//
// If the handler's work is writes to the same database, [WrapTx] and [WrapIn]
// make them happen exactly once. Expired rows are removed in the background, in
// small batches, while the store is in use.
package sqlstore

import (
	"cmp"
	"context"
	"database/sql"
	"time"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/backoff"
	"github.com/idempotency/idempotency/internal/remote"
)

// Options are the settings of a [Store].
type Options struct {
	// TTL is how long a finished id is kept. Zero means 24 hours.
	TTL time.Duration

	// Table holds the records, of any number of namespaces. It may name a
	// schema, as in "app.seen". Empty means "idempotency_keys".
	Table string

	// SkipCreate stops [New] from creating the table; see [Schema].
	SkipCreate bool

	// Isolation is that of the handlers' transactions. Zero means the database's default.
	Isolation sql.IsolationLevel
}

// A Store is an [idempotency.Claimer] on a SQL database. It needs no closing;
// the database stays the caller's. A pool of one connection is enough.
type Store struct {
	capacity
	*table
	namespace string
	retention int64 // in milliseconds
}

type capacity = remote.Room

func (t *table) store(namespace string, retention int64) *Store {
	return &Store{t.room, t, namespace, retention}
}

// find returns a request with the id's row.
func (s *Store) find(ctx context.Context, id string) (*request, error) {
	rs := requests([]idempotency.Claim{{ID: id}})
	err := s.read(ctx, rs, "")
	if err == nil {
		err = s.addHeartbeats(ctx, rs)
	}
	return rs[0], cmp.Or(wrap(err, *rs[0].Claim), rs[0].Err)
}

// Seen reports whether the id is done.
func (s *Store) Seen(ctx context.Context, messageID string) (bool, error) {
	r, err := s.find(ctx, messageID)
	return r.done(), err
}

// Lookup tells what the store knows of an id. It changes nothing, and waits for no lock.
func (s *Store) Lookup(ctx context.Context, messageID string) (idempotency.Record, error) {
	switch r, err := s.find(ctx, messageID); {
	case err != nil:
		return idempotency.Record{}, err
	case r.done():
		return idempotency.Record{Done: true, Expires: time.UnixMilli(time.Now().UnixMilli() + r.row.heldFor)}, nil
	default:
		return idempotency.Record{Running: r.running(), Failures: remote.Failures(r.row.tally, r.row.token, r.running())}, nil
	}
}

// Remember records the id as done, and starts its TTL afresh if it was. Given the
// context of the id's own handler under [WrapIn], it leaves that to the commit.
func (s *Store) Remember(ctx context.Context, messageID string) error {
	if s.willRecord(ctx, messageID) {
		return nil
	}
	s.sweepIfDue(1)
	for patience := (backoff.Timer{Limit: time.Minute}); ; {
		claims := []idempotency.Claim{{ID: messageID, State: idempotency.Done}}
		if err := cmp.Or(s.Finish(ctx, claims), claims[0].Err); causeOf(err) != locked || !patience.Sleep(ctx) {
			return err
		}
	}
}

// Forget removes the id's record, unless a claim on it is running.
func (s *Store) Forget(ctx context.Context, messageID string) error {
	r, err := s.find(ctx, messageID)
	if err != nil || r.missing() || r.running() {
		return err
	}
	rs := []*request{r}
	if r.open() && r.row.token != 0 { // a transaction may hold it by a lock
		if err := s.read(ctx, rs, "{skip locked}"); err != nil || r.missing() {
			return wrap(err, *r.Claim)
		}
	}
	_, err = s.exec(ctx, stmt("{delete} FROM {table} {by key} WHERE").then(these(s.namespace, rs)).
		then(stmt("AND format = 1 AND state = ? AND (state = 'done' OR held_until <= {now})", r.row.state)))
	return wrap(err, *r.Claim)
}
