package moving

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/idempotency/idempotency"
)

const (
	oldPrefix = "processed:"
	oldTTL    = 24 * time.Hour
	bridged   = "bridged" // a value that the old workers never write
)

// An old worker sets its key before it runs, and may yet fail and delete it. So
// finding that key must not make a record, as returning nil to the guard would.
var errOldKey = fmt.Errorf("%w: an old worker has set the key", idempotency.ErrTransient)

// BridgeKeys sets the old key too, so that it decides between this worker and one
// that knows nothing of the guard.
func BridgeKeys(guard Guard, rdb *redis.Client, handle Handler) Handler {
	wrapped := guard.Wrap(func(ctx context.Context, m Message) error {
		if m.ID == "" {
			return handle(ctx, m)
		}
		key := oldPrefix + m.ID
		value, err := rdb.SetArgs(ctx, key, bridged, redis.SetArgs{Mode: "NX", Get: true, TTL: oldTTL}).Result()
		switch {
		case errors.Is(err, redis.Nil): // there was no key
		case err != nil:
			return fmt.Errorf("%w: %w", idempotency.ErrTransient, err)
		case value != bridged:
			return errOldKey
		}
		if err := handle(ctx, m); err != nil {
			return errors.Join(err, rdb.Del(context.WithoutCancel(ctx), key).Err())
		}
		return nil
	})
	return func(ctx context.Context, m Message) error {
		if err := wrapped(ctx, m); !errors.Is(err, errOldKey) {
			return err
		}
		return nil
	}
}

// ImportKeys records the old workers' keys as done, so all of those workers must
// have stopped. A bridged key is left out, as its handler may be about to fail.
func ImportKeys(ctx context.Context, rdb *redis.Client, store idempotency.Claimer) error {
	for cursor := uint64(0); ; {
		keys, next, err := rdb.Scan(ctx, cursor, oldPrefix+"*", 1000).Result()
		if err != nil {
			return err
		}
		ids, err := oldIDs(ctx, rdb, keys)
		if err != nil {
			return err
		}
		if err := Import(ctx, store, ids); err != nil || next == 0 {
			return err
		}
		cursor = next
	}
}

func oldIDs(ctx context.Context, rdb *redis.Client, keys []string) (ids []string, _ error) {
	if len(keys) == 0 {
		return nil, nil
	}
	values, err := rdb.MGet(ctx, keys...).Result()
	for i, value := range values {
		if value != nil && value != bridged {
			ids = append(ids, strings.TrimPrefix(keys[i], oldPrefix))
		}
	}
	return ids, err
}
