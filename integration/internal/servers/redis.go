package servers

import (
	"errors"
	"fmt"
)

// Redis starts a Redis that syncs every write, so its data survives Kill. The
// args, such as "--appendonly", "no", override that. URL is a redis:// URL.
func Redis(args ...string) (*Server, error) {
	return launch("redis", func(s *Server) error { return s.setUpRedis(args) })
}

func (s *Server) setUpRedis(args []string) error {
	program, err := choose(redisBin, "redis-server", "redis-server", "valkey-server")
	s.URL = "redis://" + s.Addr
	s.argv = append([]string{program, "--bind", loopback, "--port", s.port,
		"--save", "", "--appendonly", "yes", "--appendfsync", "always"}, args...)
	s.ready = func() error { return s.redis("PING", "+PONG") }
	return err
}

// redis ends with QUIT so that a wrong reply fails at once, not at the deadline.
func (s *Server) redis(command, want string) error {
	return s.expect(command+"\r\nQUIT\r\n", want)
}

// A Cluster is the masters of a Redis Cluster, in the order of their slots.
type Cluster []*Server

// RedisCluster starts three masters, each configured as by [Redis], with a
// third of the slots each. It needs Redis 7.
func RedisCluster(args ...string) (c Cluster, err error) {
	const masters, slots = 3, 16384
	defer func() {
		if err != nil {
			c, err = nil, errors.Join(err, c.Close())
		}
	}()
	for i := range masters {
		var bus string
		s, err := launch("redis", func(s *Server) (err error) {
			if bus, err = s.reservePort(); err != nil {
				return err
			}
			return s.setUpRedis(append([]string{"--cluster-enabled", "yes", "--cluster-port", bus}, args...))
		})
		if err != nil {
			return c, err
		}
		c = append(c, s)
		// A refusal begins with "-", and QUIT's own +OK must not pass for success.
		const twice = "+OK\r\n+OK"
		err = s.redis(fmt.Sprint("CLUSTER ADDSLOTSRANGE ", i*slots/masters, (i+1)*slots/masters-1), twice)
		for _, peer := range c[:i] { // quicker than waiting for gossip
			err = errors.Join(err, peer.redis("CLUSTER MEET "+loopback+" "+s.port+" "+bus, twice))
		}
		if err != nil {
			return c, s.failure(s.argv[0], err)
		}
	}
	for _, s := range c {
		s.ready = func() error {
			// The state alone turns ok early if full coverage is not required.
			return s.redis("CLUSTER INFO", fmt.Sprint("cluster_state:ok\r\ncluster_slots_assigned:", slots))
		}
		if err := s.await(s.ready); err != nil {
			return c, err
		}
	}
	return c, nil
}

// Addrs returns the address of every master.
func (c Cluster) Addrs() []string {
	addrs := make([]string, len(c))
	for i, s := range c {
		addrs[i] = s.Addr
	}
	return addrs
}

// Close closes every master.
func (c Cluster) Close() (err error) {
	for _, s := range c {
		err = errors.Join(err, s.Close())
	}
	return err
}
