package main

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
	"time"

	"github.com/idempotency/idempotency/integration/internal/servers"
	"github.com/idempotency/idempotency/sqlstore"
)

// A kind is a server and the consumers that share it.
type kind struct {
	name      string
	start     func(...string) (*servers.Server, error)
	dialect   sqlstore.Dialect // 0 on Redis
	params    string           // end the DSN
	consumers []wiring
}

type wiring struct {
	method, driver string
}

const wrapTx = "WrapTx"

var kinds = []kind{
	{"Redis", servers.Redis, 0, "", []wiring{{"Wrap", "go-redis"}}},
	{"PostgreSQL", servers.Postgres, sqlstore.Postgres, "&connect_timeout=5", []wiring{{"Wrap", "postgres"}, {wrapTx, "pgx"}}},
	{"MariaDB", servers.MariaDB, sqlstore.MySQL, "?timeout=5s", []wiring{{"Wrap", "mysql"}, {wrapTx, "mysql"}}},
}

// A site is a running server, which each worker reaches through a proxy of its own.
type site struct {
	kind
	settings
	server  *servers.Server
	proxies []*servers.Proxy
	queues  []*queue // one for each consumer
	clients []*client

	faults          map[string]int
	records, needed int // when the last order was acknowledged
}

func startSite(k kind, set settings) (*site, error) {
	server, err := k.start()
	if err != nil {
		return nil, err
	}
	s := &site{kind: k, settings: set, server: server, faults: map[string]int{}}
	for range workers {
		proxy, err := servers.NewProxy(server.Addr)
		if err != nil {
			return nil, errors.Join(err, s.close())
		}
		s.proxies = append(s.proxies, proxy)
	}
	for range k.consumers {
		s.queues = append(s.queues, newQueue(set))
	}
	return s, nil
}

func (s *site) close() (err error) {
	for _, c := range s.clients {
		_ = c.Close() // perhaps for the second time
	}
	for _, p := range s.proxies {
		err = errors.Join(err, p.Close())
	}
	return errors.Join(err, s.server.Close())
}

// run returns when every order has been acknowledged, or has had its chance.
func (s *site) run(ctx context.Context, random *rand.Rand) (err error) {
	var running sync.WaitGroup
	defer running.Wait()
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	for i, w := range s.consumers {
		for _, proxy := range s.proxies {
			c, err := s.connect(ctx, w, s.server.Via(proxy)+s.params, s.queues[i])
			if err != nil {
				return fmt.Errorf("%s: %w", s.name, err)
			}
			s.clients = append(s.clients, c)
			for range handlersPerWorker {
				running.Go(func() { s.queues[i].consume(ctx, c.handle) })
			}
		}
	}
	end := time.Now().Add(s.length)
	for _, q := range s.queues {
		running.Go(func() { q.produce(ctx) })
	}
	// The last two leases are calm, and show whether the clean-up catches up.
	if err := s.disturb(ctx, random, end.Add(-2*s.lease)); err != nil {
		return err
	}
	sleep(ctx, time.Until(end))
	for _, q := range s.queues {
		eventually(ctx, q.drained)
	}
	// A row outlasts its retention by its lease, and then waits for the clean-up.
	since := time.Now().Add(-s.retention - 2*s.lease - min(s.retention/2, 30*time.Second))
	for _, q := range s.queues {
		s.needed += q.ackedSince(since)
	}
	s.records, err = s.countRecords(ctx, since)
	return err
}
