package moving

import (
	"context"
	"slices"

	"github.com/idempotency/idempotency"
)

// Import records ids as done, 500 in a call. It can be run again, and beside workers.
func Import(ctx context.Context, store idempotency.Claimer, ids []string) error {
	distinct := slices.Compact(slices.Sorted(slices.Values(ids)))
	for chunk := range slices.Chunk(distinct, 500) {
		claims := make([]idempotency.Claim, len(chunk))
		for i, id := range chunk {
			claims[i] = idempotency.Claim{ID: id, State: idempotency.Done}
		}
		if err := store.Finish(ctx, claims); err != nil {
			return err
		}
		for _, c := range claims {
			if c.Err == nil {
				continue
			}
			// A worker may have the row locked, which Remember waits out.
			if err := store.Remember(ctx, c.ID); err != nil {
				return err
			}
		}
	}
	return nil
}
