package integration

import (
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/redis/go-redis/v9"

	"github.com/idempotency/idempotency/integration/internal/servers"
	"github.com/idempotency/idempotency/sqlstore"
)

// A sharedServer starts when a test first needs it, and stops after the last test.
type sharedServer struct {
	start func(...string) (*servers.Server, error)
	args  []string

	once   sync.Once
	server *servers.Server
	err    error
}

var sharedServers = map[sqlstore.Dialect]*sharedServer{
	sqlstore.Postgres: {start: servers.Postgres, args: []string{"max_connections=1000", "fsync=off"}},
	sqlstore.MySQL:    {start: servers.MariaDB, args: []string{"--max-connections=1000", "--innodb-flush-log-at-trx-commit=2", "--skip-log-bin"}},
}

func closeSharedServers() (err error) {
	for _, s := range sharedServers {
		if s.server != nil {
			err = errors.Join(err, s.server.Close())
		}
	}
	return err
}

// borrow is start for a test that neither stops nor reconfigures its servers, so they
// need not wait for the disk. A SQL server takes seconds to set up, and the test gets a
// new database on a shared one.
func (b backend) borrow(t *testing.T) ([]*servers.Server, string) {
	s := sharedServers[b.dialect]
	if s == nil {
		return b.start(t, "--appendonly", "no")
	}
	servers.For(t, func(...string) (closer, error) {
		s.once.Do(func() { s.server, s.err = s.start(s.args...) })
		return func() {}, s.err
	})
	name, db := "db_"+strings.ToLower(rand.Text()), b.openDB(t, s.server.URL)
	defer db.Close()
	execAll(t, db, "CREATE DATABASE "+name)
	return []*servers.Server{s.server}, onDatabase(s.server.URL, name)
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
	started, direct := b.borrow(t)
	r := route{direct: direct}
	var swaps []string
	for _, s := range started {
		p := servers.ProxyFor(t, s.Addr)
		r.proxies, swaps = append(r.proxies, p), append(swaps, s.Addr, p.Addr)
	}
	r.address = strings.NewReplacer(swaps...).Replace(direct)
	if strings.HasSuffix(b.name, "-cluster") {
		r.announce(t, started)
	}
	return r
}

// announce has a Redis Cluster send its clients to the proxies, even those that begin at direct.
func (r route) announce(t *testing.T, nodes []*servers.Server) {
	for i, node := range nodes {
		_, port, _ := net.SplitHostPort(r.proxies[i].Addr)
		redisAdmin(t, node, "CONFIG", "SET", "cluster-announce-port", port)
	}
	for _, node := range nodes {
		rdb := redis.NewClient(&redis.Options{Addr: node.Addr})
		defer rdb.Close()
		awaitCondition(t, "the nodes know each other's proxies", func() bool {
			known := fmt.Sprint(rdb.ClusterSlots(t.Context()).Val())
			return !slices.ContainsFunc(r.proxies, func(p *servers.Proxy) bool { return !strings.Contains(known, p.Addr) })
		})
	}
}
