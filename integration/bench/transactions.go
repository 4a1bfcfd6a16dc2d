package main

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"strings"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/jackc/pgx/v5/stdlib"

	"github.com/idempotency/idempotency/integration/internal/servers"
	"github.com/idempotency/idempotency/sqlstore"
)

// A transactor is one driver's ways to write a row exactly once: ours, and an
// inbox that begins, inserts the id, writes the row and commits.
type transactor struct {
	name        string
	start       func(...string) (*servers.Server, error)
	ours, inbox func() consumer
	batches     func() consumer // ours too
}

// insertAll returns one statement that writes every message's row.
func (d database) insertAll(ms []envelope) (text string, args []any) {
	values := make([]string, len(ms))
	for i, m := range ms {
		values[i], args = "(?)", append(args, m.Meta.ID)
		if d.dialect == sqlstore.Postgres {
			values[i] = fmt.Sprintf("($%d)", i+1)
		}
	}
	return "INSERT INTO ledger VALUES " + strings.Join(values, ","), args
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
		batches: func() consumer {
			return whole(sqlstore.WrapBatchTx(guard{Store: d.store(d.open())}, func(ctx context.Context, tx *sql.Tx, ms []envelope) error {
				text, args := d.insertAll(ms)
				_, err := tx.ExecContext(ctx, text, args...)
				return err
			}))
		},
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

// openPgx returns a pool on empty tables, and database/sql's view of it.
func openPgx() (*pgxpool.Pool, *sql.DB) {
	config := must(pgxpool.ParseConfig(*serverURL))
	config.MaxConns = poolSize
	pool := must(pgxpool.NewWithConfig(background, config))
	return pool, emptied(stdlib.OpenDBFromPool(pool))
}

func pgxTransactor() transactor {
	write := func(ctx context.Context, tx pgx.Tx, m envelope) error {
		_, err := tx.Exec(ctx, "INSERT INTO ledger VALUES ($1)", m.Meta.ID)
		return err
	}
	return transactor{
		name:  "PostgreSQL with pgxpool",
		start: postgres.start,
		ours: func() consumer {
			pool, db := openPgx()
			return singly(sqlstore.WrapIn(guard{Store: postgres.store(db)}, sqlstore.Pgx(pool), write))
		},
		batches: func() consumer {
			pool, db := openPgx()
			return whole(sqlstore.WrapBatchIn(guard{Store: postgres.store(db)}, sqlstore.Pgx(pool), func(ctx context.Context, tx pgx.Tx, ms []envelope) error {
				text, args := postgres.insertAll(ms)
				_, err := tx.Exec(ctx, text, args...)
				return err
			}))
		},
		inbox: func() consumer {
			pool, _ := openPgx()
			return singly(func(ctx context.Context, m envelope) error {
				tx := must(pool.Begin(ctx))
				if must(tx.Exec(ctx, postgres.insert, m.Meta.ID)).RowsAffected() == 0 {
					return tx.Rollback(ctx)
				}
				return errors.Join(write(ctx, tx, m), tx.Commit(ctx))
			})
		},
	}
}

func (t transactor) versus(work string, l load, a aim) contest {
	return contest{"µs", t.start, []row{{t.name + ", " + work + l.String(), a, l.on(t.ours)}}, []contender{{"inbox", l.on(t.inbox)}}}
}

func transactionContests() (contests []contest) {
	few := aim{target: 0.75, goal: 1}
	for _, t := range []transactor{postgres.transactor(), pgxTransactor(), mariaDB.transactor()} {
		lone, hundreds := t.versus("", load{1, 1, newIDs}, few), load{1, 100, newIDs}
		lone.rows = append(lone.rows, row{t.name + ", " + hundreds.String(), aim{target: 40, goal: 80}, hundreds.on(t.batches)})
		contests = append(contests, lone,
			t.versus("", load{6, 1, newIDs}, few),
			t.versus("", load{16, 1, newIDs}, few),
			t.versus("", load{256, 1, newIDs}, aim{target: 0.9, goal: 1.3}),
			// With no more workers than connections, one round trip for three could give 3× at best.
			t.versus("duplicates only, ", load{2 * poolSize, 1, doneIDs}, aim{target: 3, goal: 5}))
	}
	return contests
}
