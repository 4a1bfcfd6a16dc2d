package sqlstore

var sqlite = dialect{
	schema: []string{`CREATE TABLE IF NOT EXISTS {table} (
  id          BLOB    NOT NULL,
  namespace   TEXT    NOT NULL,
  format      INTEGER NOT NULL,
  state       TEXT    NOT NULL,
  token       INTEGER NOT NULL,
  tally       INTEGER NOT NULL,
  fingerprint BLOB,
  held_until  INTEGER NOT NULL,
  purge_at    INTEGER NOT NULL,
  PRIMARY KEY (id, namespace)
) WITHOUT ROWID`,
		`CREATE INDEX IF NOT EXISTS {index} ON {table} (purge_at)`},
	quote: `"`,
	bytes: "X'%x'",
	words: []string{
		"{now}", "CAST((julianday('now') - 2440587.5) * 86400000 AS INTEGER)",
		"{int}", "",
		"{by key}", "",
		"{skip locked}", "",
		"{delete}", "DELETE",
		"{no wait}", "",
		"{and no wait}", "",
		"{max}", "MAX",
		"{insert if new}", "INSERT OR IGNORE",
	},
	home: "SELECT 'main'",

	record: func(s *Store, rs []*request) statement {
		return stmt("INSERT").then(s.intoDone(rs)).then(stmt("ON CONFLICT (id, namespace) DO UPDATE SET " + nowDone +
			", fingerprint = excluded.fingerprint, held_until = excluded.held_until, purge_at = MAX(purge_at, excluded.purge_at)"))
	},
	commit: (*Store).markDone,

	begin:       []string{"SAVEPOINT idempotency"},
	standing:    []string{"RELEASE idempotency", "SAVEPOINT idempotency"},
	errorsAbort: true,

	embedded: true,
}
