package coarse

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"
)

func TestDetachKeepsOnlyValues(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		type key struct{}
		ended, cancel := context.WithCancel(context.WithValue(t.Context(), key{}, 7))
		cancel()
		timeout := New(16 * time.Second)
		var contexts []context.Context
		for range 20 {
			ctx := timeout.Detach(ended)
			deadline, _ := ctx.Deadline()
			if left := time.Until(deadline); left < 16*time.Second || left > 17*time.Second || ctx.Value(key{}) != 7 || context.Cause(ctx) != nil {
				t.Errorf("%v is left, the value is %v, and the cause is %v", left, ctx.Value(key{}), context.Cause(ctx))
			}
			contexts = append(contexts, ctx)
			time.Sleep(300 * time.Millisecond)
		}
		for _, ctx := range contexts {
			if <-ctx.Done(); !errors.Is(context.Cause(ctx), context.DeadlineExceeded) {
				t.Errorf("the cause is %v", context.Cause(ctx))
			}
		}
	})
}
