package integration

import (
	"context"
	"strings"
	"testing"

	"github.com/idempotency/idempotency/integration/internal/servers"
)

// Sixteen workers share four server connections in transaction mode. An old PgBouncer
// loses track of the statements that pgx prepares, and a new one does not.
func TestPgBouncerLosesNoRecord(t *testing.T) {
	const cure = "default_query_exec_mode=exec"
	eachAtOnce(t, func(t *testing.T, b backend) {
		started, direct := b.start(t, "fsync=off")
		pooler := servers.For(t, started[0].PgBouncer, "default_pool_size=4")
		address := pooler.URL
		if b.name == "pgx" {
			if err := b.opening(address, "billing")(t.Context()); err != nil {
				wantRefusal(t, cure, func(context.Context) error { return err })
				if strings.Contains(err.Error(), "table") {
					t.Errorf("the error blames the table: %v", err)
				}
				address = withParams(address, cure)
			}
		}
		runAtOnce(t, b.usages(), func(t *testing.T, u usage) {
			s, orders := u.subscribe(t, address, 16), numbered("order", 200)
			handle := s.wrap(s.guard(), nil)
			deliverAll(t, handle, 16, orders)
			deliverAll(t, handle, 16, orders)
			s.wantOnce(t, direct, orders...)
		})
	}, "pgx", "pq")
}
