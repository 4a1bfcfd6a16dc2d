package sqlstore

import (
	"context"
	"database/sql"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/idempotency/idempotency/internal/backoff"
)

// A statement is SQL text with {word}s and ? marks, and an argument for each mark.
type statement struct {
	text string
	args []any
}

func stmt(text string, args ...any) statement { return statement{text, args} }

func (a statement) then(b statement) statement {
	return statement{a.text + " " + b.text, slices.Concat(a.args, b.args)}
}

// list repeats a piece of text for each request, with that request's arguments.
func list(rs []request, piece, separator string, args func(request) []any) statement {
	s := statement{text: piece + strings.Repeat(separator+piece, len(rs)-1)}
	for _, r := range rs {
		s.args = append(s.args, args(r)...)
	}
	return s
}

func idOf(r request) []any    { return []any{r.id} }
func tokenOf(r request) []any { return []any{r.Token} }

func in(column string, rs []request, arg func(request) []any) statement {
	s := list(rs, "?", ", ", arg)
	return statement{column + " IN (" + s.text + ")", s.args}
}

// perID is an expression that has each request's own number in its row.
func perID(rs []request, number func(request) int64) statement {
	cases := list(rs, "WHEN ? THEN {int}", " ", func(r request) []any { return []any{r.id, number(r)} })
	return statement{"CASE id " + cases.text + " END", cases.args}
}

func where(namespace string, rs []request) statement {
	return stmt("WHERE namespace = ? AND", namespace).then(in("id", rs, idOf))
}

// expand turns a statement's text into the dialect's SQL.
func (s *Store) expand(text string) string {
	text = s.words.Replace(text)
	if s.dialect != Postgres {
		return text
	}
	var b strings.Builder
	for i, part := range strings.Split(text, "?") {
		if i > 0 {
			b.WriteString("$" + strconv.Itoa(i))
		}
		b.WriteString(part)
	}
	return b.String()
}

// contend repeats a step that lost a race for a lock. Every step is safe to
// repeat. Other errors are the guard's to retry.
func contend(ctx context.Context, step func() error) error {
	var timer backoff.Timer
	for {
		if err := step(); err == nil || !contended(err) || !timer.Sleep(ctx, 10*time.Second) {
			return err
		}
	}
}

// exec returns the number of rows changed.
func (s *Store) exec(ctx context.Context, st statement) (int, error) {
	return s.execSQL(ctx, s.expand(st.text), st.args)
}

func (s *Store) execSQL(ctx context.Context, text string, args []any) (n int, err error) {
	err = contend(ctx, func() (err error) {
		n, err = affected(s.db.ExecContext(ctx, text, args...))
		return err
	})
	return n, err
}

func affected(result sql.Result, err error) (int, error) {
	if err != nil {
		return 0, err
	}
	n, err := result.RowsAffected()
	return int(n), err
}

// query returns rows only once the statement has ended well: a write that
// returns rows is not committed before that.
func query[T any](ctx context.Context, db *sql.DB, text string, args []any, fields func(*T) []any) (all []T, err error) {
	err = contend(ctx, func() error {
		rows, err := db.QueryContext(ctx, text, args...)
		if err != nil {
			return err
		}
		defer rows.Close()
		var row T
		dest := fields(&row)
		for all = all[:0]; rows.Next(); all = append(all, row) {
			if err := rows.Scan(dest...); err != nil {
				return err
			}
		}
		return rows.Err()
	})
	return all, err
}
