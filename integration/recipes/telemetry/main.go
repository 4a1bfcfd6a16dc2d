// Command telemetry shows a guard's metrics. Each line of its input is a message,
// and that message's id.
package main

import (
	"bufio"
	"context"
	"fmt"
	"log"
	"os"

	"github.com/idempotency/idempotency"
)

const group = "billing"

func main() {
	if err := run(context.Background()); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context) (err error) {
	guard := idempotency.Guard[string]{Store: idempotency.NewInMemoryStore(), Key: idempotency.KeyOf[string]}
	if guard.Observe, err = serveMetrics(group); err != nil {
		return err
	}
	handle := guard.Wrap(func(_ context.Context, id string) error {
		_, err := fmt.Printf("charged %s\n", id)
		return err
	})
	lines := bufio.NewScanner(os.Stdin)
	for lines.Scan() {
		if err := handle(ctx, lines.Text()); err != nil {
			return err
		}
	}
	return lines.Err()
}
