package integration

import (
	"crypto/rand"
	"errors"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/idempotency/idempotency/integration/internal/servers"
	"github.com/idempotency/idempotency/sqlstore"
)

// takeTurn lets a busy test run beside those that sleep, but not beside another like it.
func takeTurn(t *testing.T) {
	t.Parallel()
	turn.Lock()
	t.Cleanup(turn.Unlock)
}

var turn sync.Mutex

// A sharedServer starts when a test first needs it, and stops after the last test.
// None is ever crashed, so none waits for the disk.
type sharedServer struct {
	start func(...string) (servers.Cluster, error)
	args  []string

	once  sync.Once
	nodes servers.Cluster
	err   error
}

func share(start func(...string) (*servers.Server, error), args ...string) *sharedServer {
	return &sharedServer{args: args, start: func(args ...string) (servers.Cluster, error) {
		s, err := start(args...)
		if err != nil {
			return nil, err
		}
		return servers.Cluster{s}, nil
	}}
}

var (
	sharedPostgres = share(servers.Postgres, "max_connections=1000", "fsync=off")
	sharedMariaDB  = share(servers.MariaDB, "--max-connections=1000", "--innodb-flush-log-at-trx-commit=2", "--skip-log-bin")
	sharedRedis    = share(servers.Redis, "--appendonly", "no")
	sharedShard    = share(servers.Redis, "--appendonly", "no")
	sharedCluster  = &sharedServer{start: servers.RedisCluster, args: []string{"--appendonly", "no"}}
)

func closeSharedServers() (err error) {
	for _, s := range []*sharedServer{sharedPostgres, sharedMariaDB, sharedRedis, sharedShard, sharedCluster} {
		err = errors.Join(err, s.nodes.Close())
	}
	return err
}

func (s *sharedServer) get(t *testing.T) servers.Cluster {
	servers.For(t, func(...string) (closer, error) {
		s.once.Do(func() { s.nodes, s.err = s.start(s.args...) })
		return func() {}, s.err
	})
	return s.nodes
}

// borrow is start for a test that neither stops nor reconfigures its servers. On SQL
// the test gets a schema of its own. On Redis it must make up its namespaces.
func (b backend) borrow(t *testing.T) (nodes servers.Cluster, address string) {
	schema := "test_" + strings.ToLower(rand.Text())
	switch {
	case b.dialect == sqlstore.SQLite:
		return b.start(t)
	case b.dialect == sqlstore.Postgres:
		nodes = sharedPostgres.get(t)
		address = withParams(nodes[0].URL, "search_path="+schema)
	case b.dialect == sqlstore.MySQL:
		nodes = sharedMariaDB.get(t)
		address = onDatabase(nodes[0].URL, schema)
	case strings.HasSuffix(b.name, "-cluster"):
		nodes = sharedCluster.get(t)
	case strings.HasSuffix(b.name, "-ring"):
		nodes = slices.Concat(sharedRedis.get(t), sharedShard.get(t))
	default:
		nodes = sharedRedis.get(t)
	}
	if b.redis != nil {
		return nodes, strings.Join(nodes.Addrs(), ",")
	}
	db := b.openDB(t, nodes[0].URL)
	defer db.Close()
	execAll(t, db, "CREATE SCHEMA "+schema)
	return nodes, address
}

// borrowAsAdvised gives SQLite the manual's settings. Without them readers keep a
// renewal from committing, and each commit waits for the disk several times.
func (b backend) borrowAsAdvised(t *testing.T) string {
	_, address := b.borrow(t)
	if b.dialect == sqlstore.SQLite {
		address += "?_pragma=journal_mode(WAL)&_pragma=busy_timeout(5000)&_pragma=synchronous(off)"
	}
	return address
}

func onDatabase(address, name string) string {
	return strings.NewReplacer("/postgres?", "/"+name+"?", ")/test", ")/"+name).Replace(address)
}

// A route leads to a backend's servers through a proxy for each.
type route struct {
	proxies         []*servers.Proxy
	address, direct string
}

func (r route) each(command func(*servers.Proxy)) {
	for _, p := range r.proxies {
		command(p)
	}
}

func (b backend) behindProxies(t *testing.T) route {
	nodes, direct := b.borrow(t)
	r := route{direct: direct}
	var swaps []string
	for _, s := range nodes {
		p := servers.ProxyFor(t, s.Addr)
		via := p.Addr
		if strings.HasSuffix(b.name, "-cluster") { // see detours
			via = s.Addr + ">" + p.Addr
		}
		r.proxies, swaps = append(r.proxies, p), append(swaps, s.Addr, via)
	}
	r.address = strings.NewReplacer(swaps...).Replace(direct)
	return r
}
