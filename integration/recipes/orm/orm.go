// Package orm has a recipe for each of pgx, GORM, sqlx and bun. Each writes a payment
// to PostgreSQL exactly once, through the library's own kind of transaction.
package orm

import "context"

// A Payment is the message, and also the row in the table payments.
type Payment struct {
	ID    string
	Cents int64
}

func paymentID(p Payment) string { return p.ID }

// A Handler is what a queue consumer calls for each delivery.
type Handler = func(context.Context, Payment) error

// A BatchHandler is what it calls for each poll.
type BatchHandler = func(context.Context, []Payment) (int, error)
