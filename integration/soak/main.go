// Command soak keeps three workers busy on a private Redis, PostgreSQL and MariaDB,
// under faults drawn from a seed. It fails if an order is lost or is written twice
// in a transaction, if a store outgrows its retention, or if goroutines, connections
// or heap are left behind.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"math/rand/v2"
	"os"
	"os/signal"
	"runtime"
	"sync"
	"syscall"
	"time"

	"github.com/go-sql-driver/mysql"
	"github.com/redis/go-redis/v9/logging"
)

const workers = 3

type settings struct {
	length, lease, retention time.Duration
	rate                     int
	seed                     uint64
}

func main() {
	log.SetFlags(0)
	log.SetPrefix("soak: ")
	var s settings
	flag.DurationVar(&s.length, "for", 10*time.Minute, "how long orders arrive")
	flag.DurationVar(&s.lease, "lease", 15*time.Second, "the guards' lease, which also scales the faults")
	flag.DurationVar(&s.retention, "retention", 2*time.Minute, "the stores' TTL; a copy that comes later than this runs again")
	flag.IntVar(&s.rate, "rate", 20, "new orders a second, for each consumer")
	flag.Uint64Var(&s.seed, "seed", 1, "seed of the faults")
	flag.Parse()
	if s.rate < 1 || s.lease <= 0 || s.length < 4*s.lease || s.retention < 8*s.lease || flag.NArg() > 0 {
		log.Fatal("want only flags, with a positive rate and lease, a run of 4 leases or more, and a retention of 8 or more")
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := soak(ctx, s, os.Stdout)
	if stop(); err != nil {
		log.Fatal(err)
	}
}

// patience is how long recovery may take once the faults have ended.
const patience = 2 * time.Minute

func soak(ctx context.Context, s settings, out io.Writer) (err error) {
	// These clients would log every connection that breaks.
	_ = mysql.SetLogger(&mysql.NopLogger{})
	logging.Disable()

	var sites []*site
	for _, k := range kinds {
		site, startErr := startSite(k, s)
		if startErr != nil {
			return startErr
		}
		defer func() { err = errors.Join(err, site.close()) }()
		sites = append(sites, site)
	}
	before := measure(sites)

	ctx, cancel := context.WithTimeout(ctx, s.length+2*patience)
	defer cancel()
	results := make([]error, len(sites))
	var running sync.WaitGroup
	for i, site := range sites {
		running.Go(func() {
			if results[i] = site.run(ctx, rand.New(rand.NewPCG(s.seed, uint64(i)))); results[i] != nil {
				cancel()
			}
		})
	}
	running.Wait()
	if err := errors.Join(results...); err != nil {
		return err
	}

	fmt.Fprintf(out, "%v, %d workers, seed %d, lease %v, retention %v\n", s.length, workers, s.seed, s.lease, s.retention)
	for _, site := range sites {
		err = errors.Join(err, site.audit(ctx, out))
	}
	defer runtime.KeepAlive(sites) // so that whatever the stores and guards hold on to is counted
	return errors.Join(err, auditResources(ctx, sites, before, out))
}

// sleep reports false if ctx ends first.
func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(d):
		return true
	}
}

// eventually reports whether a condition comes to hold.
func eventually(ctx context.Context, holds func() bool) bool {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	for !holds() {
		if !sleep(ctx, 100*time.Millisecond) {
			return false
		}
	}
	return true
}
