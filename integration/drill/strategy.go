package main

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"time"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/sqlstore"
)

type handler = func(context.Context, order) error

// A strategy is one way to guard apply, and what it guarantees.
type strategy struct {
	name                   string
	guard                  func(*sql.DB, idempotency.Guard[order]) handler
	losesNone, doublesNone bool
}

var strategies = []strategy{
	{name: "no dedupe", guard: unguarded},
	{name: "check-then-record", guard: checkThenRecord},
	{name: "record-first", guard: recordFirst},
	{name: "Wrap", guard: wrap, losesNone: true},
	{name: "WrapTx", guard: wrapTx, losesNone: true, doublesNone: true},
}

func (s strategy) judge(r result) error {
	if s.losesNone && r.lost > 0 || s.doublesNone && r.twice > 0 {
		return fmt.Errorf("%s broke its guarantee: %d lost, %d applied twice", s.name, r.lost, r.twice)
	}
	return nil
}

var errPlanned = errors.New("planned failure")

type execer interface {
	ExecContext(context.Context, string, ...any) (sql.Result, error)
}

// apply is the handler of every strategy. It fails before it writes, so a
// failure alone doubles nothing.
func apply(ctx context.Context, db execer, o order) error {
	time.Sleep(step)
	if o.Stall {
		time.Sleep(stall)
	}
	if o.Fail {
		return errPlanned
	}
	_, err := db.ExecContext(ctx, "INSERT INTO ledger VALUES ($1)", o.Meta.ID)
	time.Sleep(step)
	return err
}

func unguarded(db *sql.DB, _ idempotency.Guard[order]) handler {
	return func(ctx context.Context, o order) error { return apply(ctx, db, o) }
}

const record = "INSERT INTO seen VALUES ($1) ON CONFLICT DO NOTHING"

func checkThenRecord(db *sql.DB, _ idempotency.Guard[order]) handler {
	return func(ctx context.Context, o order) error {
		var seen bool
		err := db.QueryRowContext(ctx, "SELECT EXISTS (SELECT FROM seen WHERE id = $1)", o.Meta.ID).Scan(&seen)
		if err != nil || seen {
			return err
		}
		if err := apply(ctx, db, o); err != nil {
			return err
		}
		_, err = db.ExecContext(ctx, record, o.Meta.ID)
		return err
	}
}

// recordFirst takes its record back after a failure, as a careful author would.
func recordFirst(db *sql.DB, _ idempotency.Guard[order]) handler {
	return func(ctx context.Context, o order) error {
		inserted, err := db.ExecContext(ctx, record, o.Meta.ID)
		if err != nil {
			return err
		}
		if n, err := inserted.RowsAffected(); err != nil || n == 0 {
			return err
		}
		if err := apply(ctx, db, o); err != nil {
			_, undoErr := db.ExecContext(ctx, "DELETE FROM seen WHERE id = $1", o.Meta.ID)
			return errors.Join(err, undoErr)
		}
		return nil
	}
}

func wrap(db *sql.DB, g idempotency.Guard[order]) handler { return g.Wrap(unguarded(db, g)) }

func wrapTx(_ *sql.DB, g idempotency.Guard[order]) handler {
	return sqlstore.WrapTx(g, func(ctx context.Context, tx *sql.Tx, o order) error { return apply(ctx, tx, o) })
}
