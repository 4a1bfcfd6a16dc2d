package integration

import (
	"cmp"
	"context"
	"crypto/tls"
	"database/sql"
	"errors"
	"fmt"
	"io"
	"net"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/go-sql-driver/mysql"
	_ "github.com/jackc/pgx/v5/stdlib"
	_ "github.com/lib/pq"
	"github.com/redis/go-redis/v9"
	"github.com/redis/go-redis/v9/logging"
	"github.com/redis/rueidis"
	_ "modernc.org/sqlite"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/integration/internal/servers"
	"github.com/idempotency/idempotency/redisstore"
	"github.com/idempotency/idempotency/sqlstore"
)

// These clients would log every connection that the tests break.
func init() {
	_ = mysql.SetLogger(&mysql.NopLogger{})
	logging.Disable()
}

// A backend is one client or driver on one kind of server.
type backend struct {
	name string

	// start returns the servers that it started, and the address for open.
	start func(t *testing.T, args ...string) ([]*servers.Server, string)

	redis   func(address string) (redisstore.Client, io.Closer, error)
	driver  string // if it is not on Redis
	dialect sqlstore.Dialect
}

func oneServer(start func(...string) (*servers.Server, error)) func(*testing.T, ...string) ([]*servers.Server, string) {
	return func(t *testing.T, args ...string) ([]*servers.Server, string) {
		s := servers.For(t, start, args...)
		return []*servers.Server{s}, s.URL
	}
}

func redisCluster(t *testing.T, args ...string) ([]*servers.Server, string) {
	c := servers.For(t, servers.RedisCluster, args...)
	return c, strings.Join(c.Addrs(), ",")
}

func redisRing(t *testing.T, args ...string) ([]*servers.Server, string) {
	a, b := servers.For(t, servers.Redis, args...), servers.For(t, servers.Redis, args...)
	return []*servers.Server{a, b}, a.Addr + "," + b.Addr
}

func sqliteFile(t *testing.T, _ ...string) ([]*servers.Server, string) {
	return nil, filepath.Join(t.TempDir(), "store.db")
}

func hosts(address string) []string {
	return strings.Split(strings.TrimPrefix(address, "redis://"), ",")
}

// detours takes addresses of the form "node>proxy" as well as plain ones. A cluster
// tells its clients the nodes' own addresses, so only a dialer can bring in a proxy.
func detours(address string) (nodes []string, dial func(ctx context.Context, network, node string) (net.Conn, error)) {
	proxies := map[string]string{}
	for _, host := range hosts(address) {
		node, proxy, _ := strings.Cut(host, ">")
		nodes, proxies[node] = append(nodes, node), proxy
	}
	return nodes, func(ctx context.Context, network, node string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, network, cmp.Or(proxies[node], node))
	}
}

func goRedis(address string) (redisstore.Client, io.Closer, error) {
	c := redis.NewClient(&redis.Options{Addr: hosts(address)[0]})
	return redisstore.GoRedis(c), c, nil
}

func goRedisCluster(address string) (redisstore.Client, io.Closer, error) {
	nodes, dial := detours(address)
	c := redis.NewClusterClient(&redis.ClusterOptions{Addrs: nodes, Dialer: dial})
	return redisstore.GoRedis(c), c, nil
}

func goRedisRing(address string) (redisstore.Client, io.Closer, error) {
	shards := map[string]string{}
	for i, host := range hosts(address) {
		shards[fmt.Sprint(i)] = host
	}
	c := redis.NewRing(&redis.RingOptions{
		Addrs:       shards,
		HeartbeatFn: func(context.Context, *redis.Client) bool { return true }, // never move keys
	})
	return redisstore.GoRedis(c), c, nil
}

type closer func()

func (c closer) Close() error { c(); return nil }

func viaRueidis(address string) (redisstore.Client, io.Closer, error) {
	nodes, dial := detours(address)
	c, err := rueidis.NewClient(rueidis.ClientOption{InitAddress: nodes, DisableCache: true,
		ConnWriteTimeout: 7 * time.Second, // the default of 10 can outlast what is left of a lease
		DialCtxFn: func(ctx context.Context, node string, _ *net.Dialer, _ *tls.Config) (net.Conn, error) {
			return dial(ctx, "tcp", node)
		}})
	if err != nil {
		return nil, nil, err
	}
	return rueidisClient{c}, closer(c.Close), nil
}

var backends = []backend{
	{name: "go-redis", start: oneServer(servers.Redis), redis: goRedis},
	{name: "go-redis-cluster", start: redisCluster, redis: goRedisCluster},
	{name: "go-redis-ring", start: redisRing, redis: goRedisRing},
	{name: "rueidis", start: oneServer(servers.Redis), redis: viaRueidis},
	{name: "rueidis-cluster", start: redisCluster, redis: viaRueidis},
	{name: "pgx", start: oneServer(servers.Postgres), driver: "pgx", dialect: sqlstore.Postgres},
	{name: "pq", start: oneServer(servers.Postgres), driver: "postgres", dialect: sqlstore.Postgres},
	{name: "mariadb", start: oneServer(servers.MariaDB), driver: "mysql", dialect: sqlstore.MySQL},
	{name: "sqlite", start: sqliteFile, driver: "sqlite", dialect: sqlstore.SQLite},
}

// each runs a subtest for each of the named backends, or for all.
func each(t *testing.T, test func(*testing.T, backend), names ...string) {
	for _, b := range backends {
		if len(names) == 0 || slices.Contains(names, b.name) {
			t.Run(b.name, func(t *testing.T) { test(t, b) })
		}
	}
}

var sqlBackends = []string{"pgx", "pq", "mariadb", "sqlite"}

// A connection is a store with a client of its own, as one process has.
type connection struct {
	store idempotency.Claimer
	db    *sql.DB // nil on Redis
	io.Closer
}

func (b backend) open(ctx context.Context, address, namespace string, ttl time.Duration) (c connection, err error) {
	if b.redis != nil {
		var client redisstore.Client
		if client, c.Closer, err = b.redis(address); err != nil {
			return c, err
		}
		c.store, err = redisstore.New(ctx, client, namespace, &redisstore.Options{TTL: ttl})
	} else {
		if c.db, err = sql.Open(b.driver, address); err != nil {
			return c, err
		}
		c.Closer = c.db
		c.store, err = sqlstore.New(ctx, c.db, b.dialect, namespace, &sqlstore.Options{TTL: ttl})
	}
	if err != nil {
		return connection{}, errors.Join(err, c.Close())
	}
	return c, nil
}

// connect is open with the default retention, for the length of a test.
func (b backend) connect(t *testing.T, address, namespace string) connection {
	t.Helper()
	c, err := b.open(t.Context(), address, namespace, 0)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = c.Close() })
	return c
}

// redisClient returns a bare client, for the length of a test.
func (b backend) redisClient(t *testing.T, address string) redisstore.Client {
	t.Helper()
	client, closer, err := b.redis(address)
	noFault(t, err)
	t.Cleanup(func() { _ = closer.Close() })
	return client
}

// guard keys string messages by themselves.
func (c connection) guard() idempotency.Guard[string] {
	return idempotency.Guard[string]{Store: c.store, Key: func(id string) string { return id }}
}
