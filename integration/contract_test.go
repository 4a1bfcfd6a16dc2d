package integration

import (
	"crypto/rand"
	"testing"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/storetest"
)

func TestContract(t *testing.T) {
	eachAtOnce(t, func(t *testing.T, b backend) {
		_, address := b.borrow(t)
		storetest.Run(t, func(t *testing.T) idempotency.Store { return b.connect(t, address, rand.Text()).store })
	})
}

// Under this common setting the driver looks for parameters in a statement itself.
func TestContractWithInterpolatedParams(t *testing.T) {
	each(t, func(t *testing.T, b backend) {
		_, address := b.borrow(t)
		storetest.Run(t, func(t *testing.T) idempotency.Store {
			return b.connect(t, address+"?interpolateParams=true", rand.Text()).store
		})
	}, "mariadb")
}
