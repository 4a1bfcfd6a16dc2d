package sqlstore

import (
	"cmp"
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/idempotency/idempotency/internal/backoff"
	"github.com/idempotency/idempotency/internal/group"
	"github.com/idempotency/idempotency/internal/remote"
	"github.com/idempotency/idempotency/internal/setup"
)

// A table runs statements on the pool, and keeps bad connections out of it.
type table struct {
	db           *sql.DB
	dialect      *dialect
	schema, name string
	words        *strings.Replacer
	pgx          bool // the driver prepares a statement once, and then takes one exchange for it
	isolation    sql.IsolationLevel
	sweeper      sweeper

	mostIdle atomic.Int64 // connections that the pool has been seen to keep; 0 if it borrows them, as from a pgxpool
	closing  sync.Mutex   // held while idle connections are being closed
	closings setup.Throttle
	slowAt   atomic.Pointer[time.Time] // when the last answer came, if it was slow
}

const (
	slowAnswer = 2 * time.Second
	slowSpell  = 15 * time.Second
)

// slow reports whether the database is known to answer, but late. An overdue call then
// says nothing of the idle connections, and new ones would be slower still.
func (t *table) slow() bool {
	at := t.slowAt.Load()
	return at != nil && time.Since(*at) < slowSpell
}

func (t *table) answered(asked time.Time) {
	if now := time.Now(); now.Sub(asked) < slowAnswer {
		t.slowAt.Store(nil)
	} else {
		t.slowAt.Store(&now)
	}
}

// room is less than the pool's size if that closes its spare connections, as the
// default one does past two: opening them again would cost more than sharing.
func (t *table) room() int {
	if t.dialect.embedded {
		return 1
	}
	pool := t.db.Stats()
	kept := max(int64(pool.Idle), t.mostIdle.Load())
	if t.mostIdle.Store(kept); pool.MaxIdleClosed > 0 && kept > 0 {
		return int(kept)
	}
	return cmp.Or(pool.MaxOpenConnections, remote.UsualRoom)
}

// run repeats a step that lost a race, or got a connection that had been closed.
// Every step is safe to repeat. Other errors are the guard's to retry.
func (t *table) run(ctx context.Context, step func(context.Context, *sql.Conn) error) error {
	if group.Resent(ctx) && !t.slow() {
		t.closeIdle()
	}
	for timer, stale := (backoff.Timer{Limit: 10 * time.Second}), 0; ; {
		err := t.runOnce(ctx, step)
		if errors.Is(err, driver.ErrBadConn) && stale < 2 {
			stale++
			t.closeIdle()
		} else if causeOf(err) != contended || !timer.Sleep(ctx) {
			return err
		}
	}
}

func (t *table) runOnce(ctx context.Context, step func(context.Context, *sql.Conn) error) error {
	conn, err := t.db.Conn(ctx)
	if err != nil {
		return err
	}
	defer conn.Close()
	if t.dialect.embedded { // an interrupted connection is closed, and may be all there is of the database
		ctx = context.WithoutCancel(ctx)
	}
	defer watch(ctx, conn)()
	asked := time.Now()
	switch err = step(ctx, conn); {
	case err == nil:
		t.answered(asked)
	case causeOf(err) == readOnly:
		// Closing it here would only give it back, if a pooler is behind.
		_, _ = conn.ExecContext(ctx, t.dialect.hangUp)
		discard(conn)
		t.closeIdle()
	case ctx.Err() != nil:
		discard(conn)
	}
	return err
}

// closeIdle follows the finding of one bad connection. Its siblings would otherwise
// be found one timeout at a time.
func (t *table) closeIdle() {
	t.closing.Lock()
	defer t.closing.Unlock()
	if t.dialect.embedded || !t.closings.Allow(time.Second) {
		return
	}
	idle := t.db.Stats().Idle
	if t.mostIdle.Load() == 0 {
		idle = remote.UsualRoom // a pgxpool has them, and does not say how many
	}
	ctx, cancel := context.WithTimeout(context.Background(), 250*time.Millisecond)
	defer cancel()
	closed := make(chan struct{}, idle)
	for range idle {
		go func() {
			if conn, err := t.db.Conn(ctx); err == nil {
				discard(conn)
			}
			closed <- struct{}{}
		}()
	}
	for range idle {
		select {
		case <-closed:
		case <-ctx.Done():
		}
	}
}

// exec returns the number of rows changed.
func (t *table) exec(ctx context.Context, st statement) (n int64, err error) {
	// A list of any length would fill pgx's cache of statements.
	text, args := t.render(st, t.pgx && len(st.args) < 10)
	err = t.run(ctx, func(ctx context.Context, conn *sql.Conn) (err error) {
		n, err = affected(conn.ExecContext(ctx, text, args...))
		return err
	})
	return n, err
}

func affected(result sql.Result, err error) (int64, error) {
	if err != nil {
		return 0, err
	}
	return result.RowsAffected()
}

// query returns rows only once the statement has ended well: a write that
// returns rows is not committed before that.
func query[T any](ctx context.Context, t *table, st statement, fields func(*T) []any) (all []T, err error) {
	text, args := t.render(st, t.pgx)
	err = t.run(ctx, func(ctx context.Context, conn *sql.Conn) error {
		rows, err := conn.QueryContext(ctx, text, args...)
		if err != nil {
			return err
		}
		defer rows.Close()
		var row T
		dest := fields(&row)
		for all = all[:0]; rows.Next(); all = append(all, row) {
			if err := rows.Scan(dest...); err != nil {
				return err
			}
		}
		return rows.Err()
	})
	return all, err
}
