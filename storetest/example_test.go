package storetest_test

import (
	"testing"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/storetest"
)

func TestStore(t *testing.T) {
	storetest.Run(t, func(*testing.T) idempotency.Store { return idempotency.NewInMemoryStore() })
}
