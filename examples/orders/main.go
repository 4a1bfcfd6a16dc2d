// Orders is a small consumer. It reads JSON envelopes, one a line, and charges
// or refunds each order once, however often its message appears.
//
//	go run ./examples/orders [FILE]
//
// With no file it reads a bundled sample. It exits with 1 if a line was bad or a
// message ran out of attempts.
package main

import (
	"context"
	_ "embed"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log"
	"os"
	"strings"
	"sync/atomic"

	"github.com/idempotency/idempotency"
)

//go:embed orders.jsonl
var sample string

func main() {
	log.SetFlags(0)
	var in io.Reader = strings.NewReader(sample)
	if len(os.Args) > 2 {
		log.Fatal("usage: orders [FILE]")
	}
	if len(os.Args) == 2 {
		file, err := os.Open(os.Args[1])
		if err != nil {
			log.Fatal(err)
		}
		in = file
	}
	if err := run(context.Background(), in, os.Stdout); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, in io.Reader, out io.Writer) error {
	app := newApp(out)
	var balance atomic.Int64
	store := idempotency.NewInMemoryStore()
	app.Handle("urn:shop:orders:created", idempotency.Wrap(store, pay(&balance, +1)))
	app.Handle("urn:shop:orders:refunded", idempotency.Wrap(store, pay(&balance, -1)))

	err := app.Consume(ctx, in)
	app.out.Printf("%s; balance %d cents", app.Totals(), balance.Load())
	return err
}

// pay is not idempotent: each run moves money.
func pay(balance *atomic.Int64, sign int64) Handler {
	return func(ctx context.Context, e Envelope) error {
		var order struct {
			Cents    int64
			Timeouts int // how many attempts the pretend card network fails
		}
		if err := json.Unmarshal(e.Data, &order); err != nil {
			return fmt.Errorf("reading data: %w", err)
		}
		if e.Attempts < order.Timeouts {
			return errors.New("the card network timed out")
		}
		balance.Add(sign * order.Cents)
		noteRun(ctx)
		return nil
	}
}
