// Command drill puts seven ways of handling duplicates through the same faults,
// on a private JetStream and PostgreSQL, and counts the orders that each loses
// or applies twice. It fails if one of the library's breaks its guarantee.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"os"
	"os/signal"
	"syscall"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/idempotency/idempotency/integration/internal/servers"
)

func main() {
	log.SetFlags(0)
	log.SetPrefix("drill: ")
	if err := command(); err != nil {
		log.Fatal(err)
	}
}

func command() error {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	if name := os.Getenv(workerEnv); name != "" {
		return work(ctx, name, os.Args[1], os.Args[2], os.Args[3])
	}

	orders := flag.Int("orders", 2000, "distinct orders")
	duplicates := flag.Int("duplicates", 200, "orders that the producer sends twice")
	kills := flag.Int("kills", 5, "workers to kill -9")
	freezes := flag.Int("freezes", 2, "workers to freeze for longer than a lease")
	dark := flag.Int("dark", 2, "workers whose network goes dark")
	seed := flag.Uint64("seed", 1, "seed of the faults")
	timeout := flag.Duration("timeout", 5*time.Minute, "give up after this long")
	flag.Parse()
	if *orders < 1 || *duplicates < 0 || *duplicates > *orders || min(*kills, *freezes, *dark) < 0 || flag.NArg() > 0 {
		return errors.New("want only flags, with orders ≥ 1, 0 ≤ duplicates ≤ orders and kills, freezes and dark ≥ 0")
	}
	ctx, cancel := context.WithTimeout(ctx, *timeout)
	defer cancel()

	broker, err := servers.NATS()
	if err != nil {
		return err
	}
	defer broker.Close()
	database, err := servers.Postgres()
	if err != nil {
		return err
	}
	defer database.Close()
	p := newPlan(*orders, *duplicates, faults{kill: *kills, terminate: 1, freeze: *freezes, darken: *dark}, *seed)
	return drill(ctx, os.Stdout, lab{broker, database}, p, 1)
}

// drill runs a trial of each strategy, atOnce of them at a time.
func drill(ctx context.Context, out io.Writer, l lab, p plan, atOnce int) error {
	results := make([]result, len(strategies))
	trials, ctx := errgroup.WithContext(ctx)
	trials.SetLimit(atOnce)
	for i, s := range strategies {
		trials.Go(func() (err error) {
			if results[i], err = l.trial(ctx, p, s.name); err != nil {
				return fmt.Errorf("%s: %w", s.name, err)
			}
			return nil
		})
	}
	if err := trials.Wait(); err != nil {
		return err
	}
	fmt.Fprintln(out, "| Strategy | Deliveries | Orders lost | Orders applied twice |\n|---|--:|--:|--:|")
	var broken error
	for i, r := range results {
		fmt.Fprintf(out, "| %s | %d | %d | %d |\n", strategies[i].name, r.deliveries, r.lost, r.twice)
		broken = errors.Join(broken, strategies[i].judge(r))
	}
	return broken
}
