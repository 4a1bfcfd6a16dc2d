package sqlstore

import (
	"context"
	"encoding/hex"
	"slices"
	"strconv"
	"strings"
)

// On PostgreSQL, the two steps that every message takes are one statement each,
// whose text does not depend on the number of ids. Arrays travel as text, which
// every driver can send. Each sits in a subquery that hides its length, or the
// server would plan the statement afresh for every call.

// A first claim does not wait for the disk. If the server crashes before its
// next flush, the claim is gone, and a copy can run beside its owner.
const (
	newClaim = `id, token, tally, NULL, $1, 1, 'open', {now} + $5, {now} + $6`
	unsynced = `set_config('synchronous_commit', 'off', true) IS NOT NULL`
	lookUp   = `FROM {table} WHERE id = asked.id AND namespace = $1`
)

// It returns a row for each id that it did not make. One that another statement
// made meanwhile cannot be read, and stands as held by somebody else.
const insertManySQL = `WITH asked AS (
  SELECT * FROM unnest((SELECT $2::text::bytea[]), (SELECT $3::text::bigint[]), (SELECT $4::text::bigint[])) AS a(id, token, tally)
), found AS (
  SELECT r.* FROM asked, LATERAL (SELECT ` + readColumns + ` ` + lookUp + ` LIMIT 1) r
), made AS (
  INSERT INTO {table} ` + allColumns + ` SELECT ` + newClaim + ` FROM asked
  WHERE id NOT IN (SELECT id FROM found) AND (SELECT ` + unsynced + `)
  ON CONFLICT DO NOTHING RETURNING id
) SELECT * FROM found UNION ALL SELECT id, 1, 'open', 0, 0, NULL, 1 FROM asked
WHERE id NOT IN (SELECT id FROM found) AND id NOT IN (SELECT id FROM made)`

// For one id, arrays and returned rows would add a quarter to the time. Naming the
// key makes New's test record fail on a table that lacks it.
const insertOneSQL = `INSERT INTO {table} ` + allColumns + ` SELECT ` + newClaim + `
FROM (VALUES ($2::bytea, $3::bigint, $4::bigint)) AS asked(id, token, tally)
WHERE NOT EXISTS (SELECT ` + lookUp + `) AND ` + unsynced + ` ON CONFLICT (id, namespace) DO NOTHING`

// Leaving purge_at as the claim set it spares an update all index writes.
const (
	recordManySQL = `INSERT INTO {table} AS r ` + allColumns + `
SELECT id, 0, 0, coalesce(fingerprint, ''), $1, 1, 'done', {now} + $4, {now} + $4
FROM unnest((SELECT $2::text::bytea[]), (SELECT $3::text::bytea[])) AS asked(id, fingerprint)
ON CONFLICT (id, namespace) DO UPDATE SET ` + nowDone + `, fingerprint = excluded.fingerprint,
  held_until = excluded.held_until, purge_at = GREATEST(r.purge_at, excluded.purge_at)`

	recordOneSQL = `UPDATE {table} SET ` + nowDone + `, fingerprint = $3,
  held_until = {now} + $4, purge_at = GREATEST(purge_at, {now} + $4) WHERE id = $2 AND namespace = $1`
)

type postgresSQL struct{ insertOne, insertMany, recordOne, recordMany string }

func newPostgresSQL(words *strings.Replacer) postgresSQL {
	// A subquery is worked out once, and not for each row.
	many := func(text string) string { return words.Replace(strings.ReplaceAll(text, "{now}", "(SELECT {now})")) }
	return postgresSQL{
		insertOne: words.Replace(insertOneSQL), insertMany: many(insertManySQL),
		recordOne: words.Replace(recordOneSQL), recordMany: many(recordManySQL),
	}
}

func (s *Store) insertPostgres(ctx context.Context, rs []request, lease int64) error {
	if r := rs[0]; len(rs) == 1 {
		n, err := s.execSQL(ctx, s.postgres.insertOne, []any{s.namespace, r.id, r.Token, r.Add, lease, lease + s.retention})
		if err != nil {
			return err
		}
		return s.afterInsert(ctx, rs, n == 1, lease)
	}
	tokens := array(rs, func(b []byte, r request) []byte { return strconv.AppendInt(b, r.Token, 10) })
	adds := array(rs, func(b []byte, r request) []byte { return strconv.AppendInt(b, r.Add, 10) })
	if err := s.readSQL(ctx, rs, s.postgres.insertMany, []any{s.namespace, array(rs, appendID), tokens, adds, lease, lease + s.retention}); err != nil {
		return err
	}
	return s.afterInsert(ctx, rs, true, lease)
}

func (s *Store) recordPostgres(ctx context.Context, rs []request) error {
	if r := rs[0]; len(rs) == 1 && r.Token != 0 { // it was claimed, so its row is nearly always there
		if n, err := s.execSQL(ctx, s.postgres.recordOne, []any{s.namespace, r.id, []byte(r.Fingerprint), s.retention}); n == 1 || err != nil {
			return err
		}
	}
	fingerprints := "{}" // unnest pads it with NULLs
	if slices.ContainsFunc(rs, func(r request) bool { return r.Fingerprint != "" }) {
		fingerprints = array(rs, func(b []byte, r request) []byte { return appendBytea(b, []byte(r.Fingerprint)) })
	}
	_, err := s.execSQL(ctx, s.postgres.recordMany, []any{s.namespace, array(rs, appendID), fingerprints, s.retention})
	return err
}

func array(rs []request, element func([]byte, request) []byte) string {
	b := append(element([]byte{'{'}, rs[0]), ',')
	b = slices.Grow(b, len(b)*len(rs))
	for _, r := range rs[1:] {
		b = append(element(b, r), ',')
	}
	b[len(b)-1] = '}'
	return string(b)
}

func appendID(b []byte, r request) []byte { return appendBytea(b, r.id) }

func appendBytea(b, value []byte) []byte { return hex.AppendEncode(append(b, `\\x`...), value) }
