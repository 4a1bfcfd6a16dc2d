package main

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"io"
	"strconv"
	"strings"
	"time"

	_ "github.com/jackc/pgx/v5/stdlib"
	_ "github.com/lib/pq"
	"github.com/redis/go-redis/v9"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/redisstore"
	"github.com/idempotency/idempotency/sqlstore"
)

// A client is one worker's side of one consumer.
type client struct {
	io.Closer
	inUse  func() int // connections
	handle func(context.Context, int) error
}

func newRedis(address string) *redis.Client {
	return redis.NewClient(&redis.Options{Addr: strings.TrimPrefix(address, "redis://")})
}

func (s *site) connect(ctx context.Context, w wiring, address string, q *queue) (c *client, err error) {
	// A run that is not recorded shows in the report if it is repeated, and need not be logged.
	g := idempotency.Guard[int]{Key: strconv.Itoa, Lease: s.lease, Observe: func(context.Context, idempotency.Event) {}}
	if s.dialect == 0 {
		rdb := newRedis(address)
		c = &client{Closer: rdb, inUse: func() int { pool := rdb.PoolStats(); return int(pool.TotalConns - pool.IdleConns) }}
		g.Store, err = redisstore.New(ctx, redisstore.GoRedis(rdb), w.method, &redisstore.Options{TTL: s.retention})
	} else {
		db, openErr := sql.Open(w.driver, address)
		if openErr != nil {
			return nil, openErr
		}
		db.SetMaxOpenConns(2 * handlersPerWorker)
		db.SetMaxIdleConns(2 * handlersPerWorker)
		c = &client{Closer: db, inUse: func() int { return db.Stats().InUse }}
		if _, err = db.ExecContext(ctx, "CREATE TABLE IF NOT EXISTS orders (n integer)"); err == nil { // with no key, so that a second write shows
			g.Store, err = sqlstore.New(ctx, db, s.dialect, w.method, &sqlstore.Options{TTL: s.retention})
		}
	}
	switch {
	case err != nil:
		return nil, errors.Join(err, c.Close())
	case w.method == wrapTx:
		c.handle = sqlstore.WrapTx(g, func(ctx context.Context, tx *sql.Tx, n int) error {
			if _, err := tx.ExecContext(ctx, fmt.Sprintf("INSERT INTO orders VALUES (%d)", n)); err != nil {
				return err
			}
			return q.work(ctx)
		})
	default:
		c.handle = g.Wrap(func(ctx context.Context, n int) error {
			err := q.work(ctx)
			if err == nil {
				q.ran(n)
			}
			return err
		})
	}
	return c, nil
}

// numbers runs a query of one column on the server itself.
func (s *site) numbers(ctx context.Context, query string, each func(int)) error {
	db, err := sql.Open(s.consumers[0].driver, s.server.URL)
	if err != nil {
		return err
	}
	defer db.Close()
	rows, err := db.QueryContext(ctx, query)
	if err != nil {
		return err
	}
	defer rows.Close()
	for n := 0; rows.Next(); each(n) {
		if err := rows.Scan(&n); err != nil {
			return err
		}
	}
	return rows.Err()
}

// countRecords leaves out the heartbeats of transactions, unless they ended before the given time.
func (s *site) countRecords(ctx context.Context, since time.Time) (count int, err error) {
	if s.dialect != 0 {
		const query = "SELECT COUNT(*) FROM idempotency_keys WHERE namespace <> '~heartbeat' OR purge_at < "
		err = s.numbers(ctx, fmt.Sprint(query, since.UnixMilli()), func(n int) { count = n })
		return count, err
	}
	rdb := newRedis(s.server.URL)
	defer rdb.Close()
	n, err := rdb.DBSize(ctx).Result()
	return int(n), err
}
