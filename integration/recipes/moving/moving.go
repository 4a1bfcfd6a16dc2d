// Package moving takes a consumer from its own table or SETNX keys to a store, and
// from one key or namespace to another, while old and new workers overlap. The
// steps are in docs/moving-in.md.
package moving

import (
	"context"
	"database/sql"

	"github.com/idempotency/idempotency"
)

// A Message stands for your own type.
type Message struct{ ID, OrderID string }

type (
	// A Guard holds the settings for messages, with Key set.
	Guard = idempotency.Guard[Message]

	// A Handler does a message's work.
	Handler = func(context.Context, Message) error

	// A TxHandler does a message's work in a transaction.
	TxHandler = func(context.Context, *sql.Tx, Message) error
)

// BridgeGuards runs a message only if neither guard has it done, and records it
// under both. Their stores must have different namespaces. Only the hooks of before
// are used: it would take a nil from an inner DeadLetter for success.
func BridgeGuards(before, after Guard, handle Handler) Handler {
	inner := Guard{Store: after.Store, Key: after.Key, Fingerprint: after.Fingerprint, Lease: after.Lease, Wait: after.Wait}
	return before.Wrap(inner.Wrap(handle))
}
