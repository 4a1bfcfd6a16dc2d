package integration

import (
	"context"
	"crypto/rand"
	"database/sql"
	"fmt"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/jackc/pgx/v5/stdlib"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/sqlstore"
)

var (
	sqlServers    = []string{"pgx", "pq", "mariadb"}
	serverClients = append([]string{"go-redis", "go-redis-cluster", "go-redis-ring", "rueidis", "rueidis-cluster"}, sqlServers...)
)

// A usage is one way to put a handler on a backend.
type usage struct {
	backend
	tx      bool // the handler writes a row in the record's transaction
	pgxpool bool // the connections are those of a pgxpool
}

func (b backend) usages() map[string]usage {
	usages := map[string]usage{"Wrap": {backend: b}}
	if b.redis == nil {
		usages["WrapTx"] = usage{backend: b, tx: true}
	}
	if b.name == "pgx" {
		usages["Wrap on a pgxpool"], usages["WrapIn"] = usage{b, false, true}, usage{b, true, true}
	}
	return usages
}

// eachUsage runs a subtest for each usage of the named backends, or of all.
func eachUsage(t *testing.T, test func(*testing.T, usage), names ...string) {
	eachAtOnce(t, func(t *testing.T, b backend) { runAtOnce(t, b.usages(), test) }, names...)
}

func runAtOnce[C any](t *testing.T, cases map[string]C, test func(*testing.T, C)) {
	var all sync.WaitGroup
	for name, c := range cases {
		all.Go(func() { t.Run(name, func(t *testing.T) { test(t, c) }) })
	}
	all.Wait()
}

type orderHandler = func(ctx context.Context, id string) error

// A subscriber is a new consumer, with a client of its own.
type subscriber struct {
	usage
	connection
	drill
	pool *pgxpool.Pool

	mu   sync.Mutex
	runs map[string]int
}

// subscribe gives a SQL client a pool that keeps all its connections, up to poolSize.
func (u usage) subscribe(t *testing.T, address string, poolSize int) *subscriber {
	t.Helper()
	s := &subscriber{usage: u, drill: drill{Namespace: "orders_" + rand.Text(), Mode: viaWrap}, runs: map[string]int{}}
	if u.pgxpool {
		var err error
		s.pool, err = pgxpool.New(t.Context(), withParams(address, fmt.Sprint("pool_max_conns=", poolSize)))
		noFault(t, err)
		s.db = stdlib.OpenDBFromPool(s.pool)
		t.Cleanup(func() { _ = s.db.Close(); go s.pool.Close() }) // which waits for dead connections
		s.store, err = sqlstore.New(t.Context(), s.db, u.dialect, s.Namespace, nil)
		noFault(t, err)
	} else if s.connection = u.connect(t, address, s.Namespace); s.db != nil {
		s.db.SetMaxOpenConns(poolSize)
		s.db.SetMaxIdleConns(poolSize)
	}
	if u.tx {
		s.Mode = viaTx
		execAll(t, s.db, "CREATE TABLE "+s.Namespace+" (id varchar(64))")
	}
	return s
}

// wrap returns a handler that takes effect and then calls rest, which may be nil.
func (s *subscriber) wrap(g idempotency.Guard[string], rest orderHandler) orderHandler {
	run := func(ctx context.Context, id string) (err error) {
		if rest != nil {
			err = rest(ctx, id)
		}
		if s.mu.Lock(); err == nil {
			s.runs[id]++
		}
		s.mu.Unlock()
		return err
	}
	insert := func(id string) string { return fmt.Sprintf("INSERT INTO %s VALUES ('%s')", s.Namespace, id) }
	switch {
	case s.tx && s.pgxpool:
		return sqlstore.WrapIn(g, sqlstore.Pgx(s.pool), func(ctx context.Context, tx pgx.Tx, id string) error {
			if _, err := tx.Exec(ctx, insert(id)); err != nil {
				return err
			}
			return run(ctx, id)
		})
	case s.tx:
		return sqlstore.WrapTx(g, func(ctx context.Context, tx *sql.Tx, id string) error {
			if _, err := tx.ExecContext(ctx, insert(id)); err != nil {
				return err
			}
			return run(ctx, id)
		})
	}
	return g.Wrap(run)
}

// wantOnce checks, on a new connection, that each order is recorded and took effect once.
func (s *subscriber) wantOnce(t *testing.T, address string, orders ...string) {
	t.Helper()
	witness := s.connect(t, address, s.Namespace)
	defer witness.Close()
	for _, id := range orders {
		wantSeen(t, witness.store, id, true)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.audit(t, witness, orders, s.runs, nil)
}

// fillPool leaves n idle connections in a SQL client's pool.
func (s *subscriber) fillPool(t *testing.T, n int) {
	for range n {
		conn, err := s.db.Conn(t.Context())
		noFault(t, err)
		defer conn.Close()
	}
}

func numbered(prefix string, n int) []string {
	ids := make([]string, n)
	for i := range ids {
		ids[i] = fmt.Sprint(prefix, i)
	}
	return ids
}

// deliverAll shares the orders among workers, and wants each to succeed at its first delivery.
func deliverAll(t *testing.T, handle orderHandler, workers int, orders []string) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), hangLimit)
	defer cancel()
	atOnce(workers, func(w int) {
		for i := w; i < len(orders); i += workers {
			if err := handle(ctx, orders[i]); err != nil {
				t.Errorf("order %s: %v", orders[i], err)
				return
			}
		}
	})
}

// A gate holds handlers until the test opens it.
type gate struct {
	arrivals chan struct{}
	opened   context.Context
	open     context.CancelFunc
}

func newGate(t *testing.T) *gate {
	g := &gate{arrivals: make(chan struct{}, 100)}
	g.opened, g.open = context.WithCancel(t.Context())
	return g
}

func (g *gate) hold(context.Context, string) error {
	if g.opened.Err() == nil {
		g.arrivals <- struct{}{}
		<-g.opened.Done()
	}
	return nil
}

// await returns when n more handlers are held.
func (g *gate) await(t *testing.T, n int) {
	t.Helper()
	for range n {
		select {
		case <-g.arrivals:
		case <-time.After(hangLimit):
			t.Fatal("a handler did not start")
		}
	}
}

// meanwhile runs f until the result is called, which waits for it. So does the test's end.
func meanwhile(t *testing.T, f func()) (wait func()) {
	var running sync.WaitGroup
	running.Go(f)
	t.Cleanup(running.Wait)
	return running.Wait
}
