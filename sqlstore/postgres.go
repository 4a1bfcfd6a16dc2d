package sqlstore

import (
	"encoding/hex"
	"slices"
	"strconv"
)

var postgres = dialect{
	schema: []string{`CREATE TABLE IF NOT EXISTS {table} (
  id          bytea    NOT NULL,
  namespace   text     COLLATE "C" NOT NULL,
  format      smallint NOT NULL,
  state       text     NOT NULL,
  token       bigint   NOT NULL,
  tally       bigint   NOT NULL,
  fingerprint bytea,
  held_until  bigint   NOT NULL,
  purge_at    bigint   NOT NULL,
  PRIMARY KEY (id, namespace)
) WITH (fillfactor = 80)`,
		`CREATE INDEX IF NOT EXISTS {index} ON {table} (purge_at)`},
	quote: `"`,
	bytes: "decode('%x', 'hex')",
	words: []string{
		"{now}", "(SELECT " + postgresNow + ")", // a subquery is worked out once
		"{int}", "::bigint",
		"{by key}", "",
		"{skip locked}", "FOR UPDATE SKIP LOCKED",
		"{delete}", "DELETE",
		"{no wait}", "",
		"{and no wait}", "AND (SELECT set_config('lock_timeout', '20ms', true) IS NOT NULL)",
	},
	home: `SELECT nspname FROM pg_namespace WHERE oid = (SELECT relnamespace FROM pg_class WHERE oid = '{table}'::regclass)`,

	claim: func(s *Store, rs []*request, lease int64) statement {
		return stmt(postgresClaim, array(rs, appendID), array(rs, appendToken), array(rs, appendAdd), s.namespace, s.namespace, lease, lease+s.retention)
	},
	record: postgresRecord,
	commit: postgresCommit,

	standing:     []string{"SAVEPOINT idempotency"},
	commitChecks: true,

	hangUp: "ROLLBACK; SELECT pg_terminate_backend(pg_backend_pid())",
}

const postgresNow = "(date_part('epoch', statement_timestamp()) * 1000)::bigint"

// The text of these statements does not depend on the number of ids. Each array sits
// in a subquery that hides its length, or the server would plan every call afresh.
//
// A claim does not wait for the disk. If the server crashes before its next flush,
// the claim is gone, and a copy can run beside its owner. A row that another statement
// made meanwhile is not returned, and so stands as busy.
const postgresClaim = `WITH asked AS (
  SELECT decode(id, 'hex') AS id, token, tally
  FROM unnest((SELECT ?::text::text[]), (SELECT ?::text::bigint[]), (SELECT ?::text::bigint[])) AS a(id, token, tally)
), found AS (
  SELECT r.* FROM asked, LATERAL (SELECT ` + readColumns + ` FROM {table}
  WHERE id = asked.id AND namespace = ? AND NOT (` + isOpen + ` AND (held_until = 0 OR token = asked.token)) LIMIT 1) r
), taken AS (
  INSERT INTO {table} AS r ` + allColumns + `
  SELECT id, token, tally, NULL, ?, 1, 'open', {now} + ?, {now} + ? FROM asked WHERE id NOT IN (SELECT id FROM found)
  AND (SELECT set_config('synchronous_commit', 'off', true) IS NOT NULL) {and no wait}
  ON CONFLICT (id, namespace) DO UPDATE SET
    tally = CASE WHEN r.purge_at > {now} THEN r.tally ELSE 0 END + CASE WHEN r.held_until = 0 THEN excluded.tally ELSE 0 END,
    token = excluded.token, held_until = excluded.held_until, purge_at = excluded.purge_at
  WHERE r.format = 1 AND r.state = 'open' AND (r.held_until = 0 OR r.token = excluded.token) RETURNING ` + readColumns + `
) SELECT * FROM found UNION ALL SELECT * FROM taken`

// Leaving purge_at as the claim set it spares the update all index writes.
const postgresToDone = `ON CONFLICT (id, namespace) DO UPDATE SET ` + nowDone + `, fingerprint = excluded.fingerprint,
  held_until = excluded.held_until, purge_at = GREATEST(r.purge_at, excluded.held_until)`

func postgresRecord(s *Store, rs []*request) statement {
	fingerprints := "{}" // unnest pads it with NULLs
	if slices.ContainsFunc(rs, func(r *request) bool { return r.Fingerprint != "" }) {
		fingerprints = array(rs, func(b []byte, r *request) []byte { return appendHex(b, []byte(r.Fingerprint)) })
	}
	return stmt(`INSERT INTO {table} AS r `+allColumns+`
SELECT decode(id, 'hex'), 0, 0, decode(coalesce(fingerprint, ''), 'hex'), ?, 1, 'done', {now} + ?, {now} + ?
FROM unnest((SELECT ?::text::text[]), (SELECT ?::text::text[])) AS asked(id, fingerprint) WHERE true {and no wait}
`+postgresToDone, s.namespace, s.retention, s.retention, array(rs, appendID), fingerprints)
}

// An UPDATE would cause false failures under SERIALIZABLE. A row that has to be inserted
// keeps the token 1, so it is not counted, and the transaction rolls back. The server
// plans this statement every time, which costs less without arrays and subqueries.
//
// If the handler has ended its transaction, this one begins with the statement, and writes
// nothing. That holds only for text that is sent unprepared, which the first SELECT forces.
func postgresCommit(s *Store, rs []*request) statement {
	return stmt("SELECT; WITH recorded AS (INSERT INTO {table} AS r "+allColumns+
		" SELECT id, 1, 0, fingerprint, ?, 1, 'done', "+postgresNow+" + ?, 0 FROM (VALUES", s.namespace, s.retention).
		then(list(rs, "(?, ?)", ", ", func(r *request) []any { return []any{r.id, []byte(r.Fingerprint)} })).
		then(stmt(") AS asked(id, fingerprint) WHERE transaction_timestamp() <> statement_timestamp() " + postgresToDone +
			" WHERE r.format = 1 AND r.state = 'open' RETURNING token) SELECT FROM recorded WHERE token = 0"))
}

func array(rs []*request, element func([]byte, *request) []byte) string {
	b := append(element([]byte{'{'}, rs[0]), ',')
	b = slices.Grow(b, len(b)*len(rs))
	for _, r := range rs[1:] {
		b = append(element(b, r), ',')
	}
	b[len(b)-1] = '}'
	return string(b)
}

func appendID(b []byte, r *request) []byte    { return appendHex(b, r.id) }
func appendToken(b []byte, r *request) []byte { return strconv.AppendInt(b, r.Token, 10) }
func appendAdd(b []byte, r *request) []byte   { return strconv.AppendInt(b, r.Add, 10) }

func appendHex(b, value []byte) []byte { return append(hex.AppendEncode(append(b, '"'), value), '"') }
