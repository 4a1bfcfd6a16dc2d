package moving

import (
	"fmt"
	"testing"

	"github.com/idempotency/idempotency"
)

func importMany(t *testing.T, store idempotency.Claimer) {
	var ids []string
	for i := range 1200 {
		ids = append(ids, fmt.Sprint(i), fmt.Sprint(i))
	}
	must(t, Import(t.Context(), store, ids))
	wantSeen(t, store, len(ids)/2)
}

// wantSeen checks that the ids are the numbers below n.
func wantSeen(t *testing.T, store idempotency.Store, n int) {
	for i := range n + 1 {
		if seen, err := store.Seen(t.Context(), fmt.Sprint(i)); seen != (i < n) || err != nil {
			t.Fatalf("id %d: seen is %t, with the error %v", i, seen, err)
		}
	}
}
