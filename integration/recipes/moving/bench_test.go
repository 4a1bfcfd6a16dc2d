package moving

import (
	"context"
	"crypto/rand"
	"fmt"
	"slices"
	"testing"

	"golang.org/x/sync/errgroup"

	"github.com/idempotency/idempotency"
)

// BenchmarkMillion imports a million random UUIDs into a new server. Use -benchtime 1x.
func BenchmarkMillion(b *testing.B) {
	ids := make([]string, 1_000_000)
	for i := range ids {
		var u [16]byte
		rand.Read(u[:])
		ids[i] = fmt.Sprintf("%x-%x-%x-%x-%x", u[:4], u[4:6], u[6:8], u[8:10], u[10:])
	}
	measure := func(server string, open func(*testing.B) idempotency.Claimer) {
		for _, way := range []struct {
			name string
			run  func(context.Context, idempotency.Claimer, []string) error
		}{{"Import", Import}, {"Remember", rememberAll}} {
			b.Run(way.name+"/"+server, func(b *testing.B) {
				store := open(b)
				for b.Loop() {
					must(b, way.run(b.Context(), store, ids))
				}
				for i := 0; i < len(ids); i += 1000 {
					if seen, err := store.Seen(b.Context(), ids[i]); !seen {
						b.Fatalf("id %d was not imported: %v", i, err)
					}
				}
			})
		}
	}
	measure("Redis", func(b *testing.B) idempotency.Claimer {
		return redisStore(b, openRedis(b, "--appendfsync", "everysec"), "billing")
	})
	for _, d := range databases {
		measure(d.name, func(b *testing.B) idempotency.Claimer { return d.open(b).store(b, "billing") })
	}
}

func rememberAll(ctx context.Context, store idempotency.Claimer, ids []string) error {
	const goroutines = 64
	group, ctx := errgroup.WithContext(ctx)
	for share := range slices.Chunk(ids, len(ids)/goroutines) {
		group.Go(func() error {
			for _, id := range share {
				if err := store.Remember(ctx, id); err != nil {
					return err
				}
			}
			return nil
		})
	}
	return group.Wait()
}
