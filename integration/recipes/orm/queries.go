package orm

import (
	"context"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
)

type execer interface {
	Exec(context.Context, string, ...any) (pgconn.CommandTag, error)
}

// Queries stands for the type that sqlc generates.
type Queries struct{ db execer }

// WithTx returns queries that run in tx.
func (*Queries) WithTx(tx pgx.Tx) *Queries { return &Queries{tx} }

// CreatePayment inserts a row.
func (q *Queries) CreatePayment(ctx context.Context, p Payment) error {
	_, err := q.db.Exec(ctx, "INSERT INTO payments (id, cents) VALUES ($1, $2)", p.ID, p.Cents)
	return err
}
