package outbox

import (
	"context"
	"log"
	"net"
	"os"
	"os/exec"
	"strconv"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/idempotency/idempotency/integration/internal/servers"
)

const victimEnv = "OUTBOX_TEST_VICTIM"

func TestMain(m *testing.M) {
	if url := os.Getenv(victimEnv); url != "" {
		log.Fatal(deliverAndDie(url, os.Args[1]))
	}
	m.Run()
}

// exitAfterDelivery is a victim's status if its delivery had fewer points than it was given.
const exitAfterDelivery = 3

// deliverAndDie delivers the order whose id is point, and kills its process at that
// point. There is one before and one after each write to the database, which can tell no
// other moments apart.
func deliverAndDie(url, point string) error {
	ctx := context.Background()
	left := new(atomic.Int64)
	config, err := pgxpool.ParseConfig(url)
	if err != nil {
		return err
	}
	config.ConnConfig.DialFunc = func(ctx context.Context, network, addr string) (net.Conn, error) {
		conn, err := new(net.Dialer).DialContext(ctx, network, addr)
		return fatalConn{conn, left}, err
	}
	pool, guard, err := Open(ctx, config)
	if err != nil {
		return err
	}
	guard.Lease = 2 * time.Second
	handle, err := NewHandler(guard, pool)
	if err != nil {
		return err
	}
	n, err := strconv.ParseInt(point, 10, 64)
	if err != nil {
		return err
	}
	left.Store(n)
	if err := handle(ctx, Order{ID: point, Cents: 100}); err != nil {
		return err
	}
	os.Exit(exitAfterDelivery) // with no ack
	return nil
}

type fatalConn struct {
	net.Conn
	left *atomic.Int64
}

func (c fatalConn) Write(p []byte) (int, error) {
	c.pass()
	defer c.pass()
	return c.Conn.Write(p)
}

func (c fatalConn) pass() {
	if c.left.Add(-1) == 0 {
		_ = syscall.Kill(os.Getpid(), syscall.SIGKILL)
		select {}
	}
}

type shop struct {
	url    string
	pool   *pgxpool.Pool
	handle func(context.Context, Order) error
}

func newShop(t *testing.T) shop {
	s := shop{url: servers.For(t, servers.Postgres).URL}
	config, err := pgxpool.ParseConfig(s.url)
	must(t, err)
	pool, guard, err := Open(t.Context(), config)
	must(t, err)
	t.Cleanup(pool.Close)
	must(t, Migrate(t.Context(), pool))
	_, err = pool.Exec(t.Context(), "CREATE TABLE orders (id text NOT NULL, cents bigint NOT NULL CHECK (cents > 0))")
	must(t, err)
	s.pool = pool
	s.handle, err = NewHandler(guard, pool)
	must(t, err)
	return s
}

// count returns an order's rows and jobs, as of one moment.
func (s shop) count(t *testing.T, id string) (rows, jobs int) {
	must(t, s.pool.QueryRow(t.Context(), `SELECT (SELECT count(*) FROM orders WHERE id = $1),
		(SELECT count(*) FROM river_job WHERE args->>'order_id' = $1)`, id).Scan(&rows, &jobs))
	return rows, jobs
}

func (s shop) want(t *testing.T, id string, n int) {
	t.Helper()
	if rows, jobs := s.count(t, id); rows != n || jobs != n {
		t.Errorf("order %s has %d rows and %d jobs, want %d of each", id, rows, jobs, n)
	}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestKillAtAnyPointLeavesOneJob(t *testing.T) {
	t.Parallel()
	s := newShop(t)
	var ids []string
	for killed := true; killed; {
		id := strconv.Itoa(len(ids) + 1)
		ids = append(ids, id)
		victim := exec.CommandContext(t.Context(), os.Args[0], id)
		victim.Env = append(os.Environ(), victimEnv+"="+s.url)
		out, err := victim.CombinedOutput()
		status := victim.ProcessState.ExitCode()
		if killed = status == -1; !killed && status != exitAfterDelivery || len(ids) > 200 {
			t.Fatalf("point %s: %v: %s", id, err, out)
		}
	}

	committed := 0
	for _, id := range ids[:len(ids)-1] {
		rows, jobs := s.count(t, id)
		if committed += jobs; rows != jobs {
			t.Errorf("the kill at point %s left %d rows and %d jobs", id, rows, jobs)
		}
	}
	t.Logf("%d kills, %d of them after the commit was sent", len(ids)-1, committed)
	if committed == 0 || committed == len(ids)-1 {
		t.Error("want kills on both sides of the commit")
	}

	var copies sync.WaitGroup
	for _, id := range append(ids, ids...) {
		copies.Go(func() {
			if err := s.handle(t.Context(), Order{ID: id, Cents: 100}); err != nil {
				t.Errorf("redelivering order %s: %v", id, err)
			}
		})
	}
	copies.Wait()
	for _, id := range ids {
		s.want(t, id, 1)
	}
}

func TestOnlyACommittedOrderGetsItsReceipt(t *testing.T) {
	t.Parallel()
	s := newShop(t)
	if err := s.handle(t.Context(), Order{ID: "free"}); err == nil {
		t.Error("an order that breaks a constraint was accepted")
	}
	s.want(t, "free", 0)
	for range 2 {
		must(t, s.handle(t.Context(), Order{ID: "4711", Cents: 100}))
	}
	s.want(t, "4711", 1)

	sent := make(chan string, 10)
	sender, err := NewSender(s.pool, func(_ context.Context, id string) error {
		sent <- id
		return nil
	})
	must(t, err)
	must(t, sender.Start(t.Context()))
	defer func() { must(t, sender.Stop(t.Context())) }()
	select {
	case id := <-sent:
		if id != "4711" {
			t.Errorf("sent a receipt for %s", id)
		}
	case <-time.After(time.Minute):
		t.Error("no receipt was sent")
	}
}
