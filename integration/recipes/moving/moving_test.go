package moving

import (
	"context"
	"testing"
)

func TestChangingTheKeyAndNamespaceAppliesEachOrderOnce(t *testing.T) {
	r, rdb, before, _ := onRedis(t)
	after := Guard{Store: redisStore(t, rdb, "billing-by-order"), Key: byOrder}
	old, bridge, final := before.Wrap(r.handle), BridgeGuards(before, after, r.handle), after.Wrap(r.handle)

	r.serve(old)
	r.serve(old, bridge)
	r.retire() // as waiting for the TTL does
	r.serve(bridge)
	r.serve(bridge, final)
	r.serve(final)
	r.wantEachOnce(r.runs)
}

func TestMessageParkedBetweenGuardsCanBeRedriven(t *testing.T) {
	r, rdb, before, _ := onRedis(t)
	before.MaxAttempts, before.DeadLetter = 1, func(context.Context, Message, error) error { return nil }
	after := before
	after.Store, after.Key = redisStore(t, rdb, "billing-by-order"), byOrder
	m := Message{ID: "message", OrderID: "order"}
	must(t, BridgeGuards(before, after, func(context.Context, Message) error { return errPlanned })(t.Context(), m))

	r.failed[m] = true
	must(t, BridgeGuards(before, after, r.handle)(t.Context(), m))
	if r.runs[m.OrderID] != 1 {
		t.Error("the redriven message was skipped")
	}
}
