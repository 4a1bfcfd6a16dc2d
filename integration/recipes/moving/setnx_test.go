package moving

import (
	"context"
	"errors"
	"fmt"
	"testing"

	"github.com/redis/go-redis/v9"
)

// oldSetNX is the hand-made code, which knows nothing of the library.
func oldSetNX(rdb *redis.Client, handle Handler) Handler {
	return func(ctx context.Context, m Message) error {
		if set, err := rdb.SetNX(ctx, oldPrefix+m.ID, 1, oldTTL).Result(); err != nil || !set {
			return err
		}
		if err := handle(ctx, m); err != nil {
			return errors.Join(err, rdb.Del(ctx, oldPrefix+m.ID).Err())
		}
		return nil
	}
}

func onRedis(t *testing.T) (*rollout, *redis.Client, Guard, func() error) {
	t.Parallel()
	rdb := openRedis(t, "--appendonly", "no")
	store := redisStore(t, rdb, "billing")
	return newRollout(t), rdb, Guard{Store: store, Key: byID}, func() error { return ImportKeys(t.Context(), rdb, store) }
}

func TestMovingFromKeysAppliesEachOrderOnce(t *testing.T) {
	r, rdb, guard, importKeys := onRedis(t)
	old, bridge, final := oldSetNX(rdb, r.handle), BridgeKeys(guard, rdb, r.handle), guard.Wrap(r.handle)

	r.serve(old)
	r.serve(old, bridge)
	r.during(bridge, importKeys)
	r.serve(bridge, final)
	r.serve(final)
	r.wantEachOnce(r.runs)
}

// wantRetryToRun fails a first run after meanwhile, and then delivers the message again.
func (r *rollout) wantRetryToRun(guard Guard, first func(Handler) Handler, meanwhile func(Message) error) {
	m := Message{ID: "message", OrderID: "order"}
	err := first(func(context.Context, Message) error {
		must(r, meanwhile(m))
		return errPlanned
	})(r.Context(), m)
	if !errors.Is(err, errPlanned) {
		r.Fatalf("the first run returned %v", err)
	}
	r.failed[m] = true
	must(r, guard.Wrap(r.handle)(r.Context(), m))
	if r.runs[m.OrderID] != 1 {
		r.Error("the message was lost")
	}
}

func TestMeetingAnOldWorkersKeyMakesNoRecord(t *testing.T) {
	r, rdb, guard, _ := onRedis(t)
	r.wantRetryToRun(guard, func(h Handler) Handler { return oldSetNX(rdb, h) },
		func(m Message) error { return BridgeKeys(guard, rdb, r.handle)(t.Context(), m) })
}

func TestImportLeavesOutARunningMessage(t *testing.T) {
	r, rdb, guard, importKeys := onRedis(t)
	r.wantRetryToRun(guard, func(h Handler) Handler { return BridgeKeys(guard, rdb, h) },
		func(Message) error { return importKeys() })
}

func TestKeyOfACrashedBridgeDoesNotLoseItsMessage(t *testing.T) {
	r, rdb, guard, _ := onRedis(t)
	must(t, rdb.Set(t.Context(), oldPrefix+"message-0", bridged, oldTTL).Err())
	r.serve(BridgeKeys(guard, rdb, r.handle))
	if r.runs["order-0"] != 1 {
		t.Errorf("the order was applied %d times", r.runs["order-0"])
	}
}

func TestImportKeysReadsEveryPage(t *testing.T) {
	_, rdb, guard, importKeys := onRedis(t)
	keys := map[string]string{}
	for i := range 2500 {
		keys[fmt.Sprint(oldPrefix, i)] = "1"
	}
	must(t, rdb.MSet(t.Context(), keys).Err())
	must(t, importKeys())
	wantSeen(t, guard.Store, len(keys))
}
