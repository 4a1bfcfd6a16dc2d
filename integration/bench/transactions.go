package main

import (
	"context"
	"database/sql"
	"errors"

	"github.com/idempotency/idempotency/integration/internal/servers"
	"github.com/idempotency/idempotency/sqlstore"
)

// A transactor is one driver's ways to write a row exactly once: ours, and an
// inbox that begins, inserts the id, writes the row and commits.
type transactor struct {
	name        string
	start       func(...string) (*servers.Server, error)
	ours, inbox func() consumer
}

func (d database) transactor() transactor {
	insert := d.sql("INSERT INTO ledger VALUES (?)")
	write := func(ctx context.Context, tx *sql.Tx, m envelope) error {
		_, err := tx.ExecContext(ctx, insert, m.Meta.ID)
		return err
	}
	return transactor{
		name:  d.name,
		start: d.start,
		ours:  func() consumer { return singly(sqlstore.WrapTx(guard{Store: d.store(d.open())}, write)) },
		inbox: func() consumer {
			db := d.open()
			return singly(func(ctx context.Context, m envelope) error {
				tx := must(db.BeginTx(ctx, nil))
				if must(must(tx.ExecContext(ctx, d.insert, m.Meta.ID)).RowsAffected()) == 0 {
					return tx.Rollback()
				}
				return errors.Join(write(ctx, tx, m), tx.Commit())
			})
		},
	}
}

func (t transactor) versus(work string, l load, a aim) contest {
	return contest{"µs", t.start, []row{{t.name + ", " + work + l.String(), a, l.on(t.ours)}}, []contender{{"inbox", l.on(t.inbox)}}}
}

func transactionContests() (contests []contest) {
	few := aim{target: 0.75, goal: 1}
	for _, t := range []transactor{postgres.transactor(), mariaDB.transactor()} {
		contests = append(contests,
			t.versus("", load{1, 1, newIDs}, few),
			t.versus("", load{6, 1, newIDs}, few),
			t.versus("", load{16, 1, newIDs}, few),
			t.versus("", load{256, 1, newIDs}, aim{target: 0.9, goal: 1.3}),
			// With no more workers than connections, one round trip for three could give 3× at best.
			t.versus("duplicates only, ", load{2 * poolSize, 1, doneIDs}, aim{target: 3, goal: 5}))
	}
	return contests
}
