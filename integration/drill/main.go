// Command drill puts five ways of handling duplicates through the same faults,
// on a private JetStream and PostgreSQL, and counts the orders that each loses
// or applies twice. It fails if Wrap or WrapTx breaks its guarantee.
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
		return work(ctx, name, os.Args[1], os.Args[2])
	}

	orders := flag.Int("orders", 2000, "distinct orders")
	duplicates := flag.Int("duplicates", 200, "orders that the producer sends twice")
	kills := flag.Int("kills", 5, "workers to kill -9")
	seed := flag.Uint64("seed", 1, "seed of the faults")
	timeout := flag.Duration("timeout", 5*time.Minute, "give up after this long")
	flag.Parse()
	if *orders < 1 || *duplicates < 0 || *duplicates > *orders || *kills < 0 || flag.NArg() > 0 {
		return errors.New("want only flags, with orders ≥ 1, 0 ≤ duplicates ≤ orders and kills ≥ 0")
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
	return drill(ctx, os.Stdout, newPlan(*orders, *duplicates, *kills, *seed), broker.URL, database.URL)
}

func drill(ctx context.Context, out io.Writer, p plan, natsURL, postgresURL string) error {
	s, err := connect(natsURL, postgresURL)
	if err != nil {
		return err
	}
	defer s.close()
	fmt.Fprintln(out, "| Strategy | Deliveries | Orders lost | Orders applied twice |\n|---|--:|--:|--:|")
	var broken error
	for _, strategy := range strategies {
		r, err := s.trial(ctx, p, strategy.name)
		if err != nil {
			return fmt.Errorf("%s: %w", strategy.name, err)
		}
		fmt.Fprintf(out, "| %s | %d | %d | %d |\n", strategy.name, r.deliveries, r.lost, r.twice)
		broken = errors.Join(broken, strategy.judge(r))
	}
	return broken
}
