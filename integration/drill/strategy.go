package main

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/sqlstore"
)

type (
	guard = idempotency.Guard[order]

	// A handler returns how many leading orders are finished, and the next one's error.
	handler = func(context.Context, []order) (int, error)
)

// A strategy is one way to guard apply, and what it guarantees.
type strategy struct {
	name                   string
	wrap                   func(database, guard) handler
	onPgx, batched         bool
	losesNone, doublesNone bool
}

var strategies = []strategy{
	{name: "no dedupe", wrap: unguarded},
	{name: "check-then-record", wrap: checkThenRecord},
	{name: "record-first", wrap: recordFirst},
	{name: "Wrap", wrap: wrap, losesNone: true},
	{name: "WrapTx", wrap: wrapTx, losesNone: true, doublesNone: true},
	{name: "WrapIn", wrap: wrapIn, onPgx: true, losesNone: true, doublesNone: true},
	{name: "WrapBatchIn", wrap: wrapBatchIn, onPgx: true, batched: true, losesNone: true, doublesNone: true},
}

func (s strategy) judge(r result) error {
	if s.losesNone && r.lost > 0 || s.doublesNone && r.twice > 0 {
		return fmt.Errorf("%s broke its guarantee: %d lost, %d applied twice", s.name, r.lost, r.twice)
	}
	return nil
}

var errPlanned = errors.New("planned failure")

// apply is the handler of every strategy. It fails before it writes, so a
// failure alone doubles nothing.
func apply[R any](ctx context.Context, exec func(context.Context, string, ...any) (R, error), o order) error {
	time.Sleep(step)
	if o.Stall {
		time.Sleep(stall)
	}
	if o.Fail {
		return errPlanned
	}
	_, err := exec(ctx, "INSERT INTO ledger VALUES ($1)", o.Meta.ID)
	time.Sleep(step)
	return err
}

func oneByOne(handle func(context.Context, order) error) handler {
	return func(ctx context.Context, orders []order) (int, error) {
		for i, o := range orders {
			if err := handle(ctx, o); err != nil {
				return i, err
			}
		}
		return len(orders), nil
	}
}

func unguarded(db database, _ guard) handler {
	return oneByOne(func(ctx context.Context, o order) error { return apply(ctx, db.ExecContext, o) })
}

const record = "INSERT INTO seen VALUES ($1) ON CONFLICT DO NOTHING"

func checkThenRecord(db database, _ guard) handler {
	return oneByOne(func(ctx context.Context, o order) error {
		var seen bool
		err := db.QueryRowContext(ctx, "SELECT EXISTS (SELECT FROM seen WHERE id = $1)", o.Meta.ID).Scan(&seen)
		if err != nil || seen {
			return err
		}
		if err := apply(ctx, db.ExecContext, o); err != nil {
			return err
		}
		_, err = db.ExecContext(ctx, record, o.Meta.ID)
		return err
	})
}

// recordFirst takes its record back after a failure, as a careful author would.
func recordFirst(db database, _ guard) handler {
	return oneByOne(func(ctx context.Context, o order) error {
		inserted, err := db.ExecContext(ctx, record, o.Meta.ID)
		if err != nil {
			return err
		}
		if n, err := inserted.RowsAffected(); err != nil || n == 0 {
			return err
		}
		if err := apply(ctx, db.ExecContext, o); err != nil {
			_, undoErr := db.ExecContext(ctx, "DELETE FROM seen WHERE id = $1", o.Meta.ID)
			return errors.Join(err, undoErr)
		}
		return nil
	})
}

func wrap(db database, g guard) handler {
	return oneByOne(g.Wrap(func(ctx context.Context, o order) error { return apply(ctx, db.ExecContext, o) }))
}

func wrapTx(_ database, g guard) handler {
	return oneByOne(sqlstore.WrapTx(g, func(ctx context.Context, tx *sql.Tx, o order) error { return apply(ctx, tx.ExecContext, o) }))
}

func wrapIn(db database, g guard) handler {
	return oneByOne(sqlstore.WrapIn(g, sqlstore.Pgx(db.pool), func(ctx context.Context, tx pgx.Tx, o order) error { return apply(ctx, tx.Exec, o) }))
}

func wrapBatchIn(db database, g guard) handler {
	return sqlstore.WrapBatchIn(g, sqlstore.Pgx(db.pool), func(ctx context.Context, tx pgx.Tx, orders []order) error {
		for _, o := range orders {
			if err := apply(ctx, tx.Exec, o); err != nil {
				return err
			}
		}
		return nil
	})
}
