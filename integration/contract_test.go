package integration

import (
	"crypto/rand"
	"testing"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/storetest"
)

func TestContract(t *testing.T) {
	each(t, func(t *testing.T, b backend) {
		t.Parallel()
		_, address := b.start(t)
		storetest.Run(t, func(t *testing.T) idempotency.Store { return b.connect(t, address, rand.Text()).store })
	})
}

// docs/stores.md advises this setting, under which the driver quotes the ids itself.
func TestContractWithInterpolatedParams(t *testing.T) {
	each(t, func(t *testing.T, b backend) {
		_, address := b.start(t)
		storetest.Run(t, func(t *testing.T) idempotency.Store {
			return b.connect(t, address+"?interpolateParams=true", rand.Text()).store
		})
	}, "mariadb")
}
