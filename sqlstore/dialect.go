package sqlstore

import (
	"errors"
	"fmt"
	"regexp"
	"strings"
)

// A Dialect names a kind of database.
type Dialect uint8

// The dialects.
const (
	Postgres Dialect = iota + 1 // PostgreSQL, through pgx or lib/pq
	MySQL                       // MySQL 8, or MariaDB 10.6 or later
	SQLite                      // SQLite 3.32 or later, in a file
)

// Statements are written once, with a {word} wherever the dialects differ.
var words = map[Dialect][]string{
	Postgres: {
		"{now}", "(date_part('epoch', statement_timestamp()) * 1000)::bigint",
		"{int}", "?::bigint",
		"{by key}", "",
		"{skip locked}", "FOR UPDATE SKIP LOCKED",
		"{delete}", "DELETE",
		"{max}", "GREATEST",
	},
	MySQL: {
		"{now}", "(TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6)) DIV 1000)",
		"{int}", "?",
		// A scan, which the planner prefers on a small table, locks every row.
		"{by key}", "FORCE INDEX (PRIMARY)",
		"{skip locked}", "FOR UPDATE SKIP LOCKED",
		"{delete}", "DELETE {table}",
		"{max}", "GREATEST",
		"{insert if new}", "INSERT IGNORE",
		"{or else update}", "ON DUPLICATE KEY UPDATE fingerprint = VALUES(fingerprint), held_until = VALUES(held_until), purge_at = VALUES(purge_at)",
	},
	SQLite: {
		"{now}", "CAST((julianday('now') - 2440587.5) * 86400000 AS INTEGER)",
		"{int}", "?",
		"{by key}", "",
		"{skip locked}", "",
		"{delete}", "DELETE",
		"{max}", "MAX",
		"{insert if new}", "INSERT OR IGNORE",
		"{or else update}", "ON CONFLICT (id, namespace) DO UPDATE SET fingerprint = excluded.fingerprint, held_until = excluded.held_until, purge_at = excluded.purge_at",
	},
}

// The id leads the key, so that no plan can walk a whole namespace.
var schemas = map[Dialect][]string{
	Postgres: {`CREATE TABLE IF NOT EXISTS {table} (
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
	MySQL: {`CREATE TABLE IF NOT EXISTS {table} (
  id          VARBINARY(129) NOT NULL,
  namespace   VARBINARY(128) NOT NULL,
  format      SMALLINT       NOT NULL,
  state       VARBINARY(8)   NOT NULL,
  token       BIGINT         NOT NULL,
  tally       BIGINT         NOT NULL,
  fingerprint VARBINARY(129),
  held_until  BIGINT         NOT NULL,
  purge_at    BIGINT         NOT NULL,
  PRIMARY KEY (id, namespace),
  KEY {index} (purge_at)
) ENGINE = InnoDB`},
	SQLite: {`CREATE TABLE IF NOT EXISTS {table} (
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
}

const defaultTable = "idempotency_keys"

// Short enough that the index's name fits PostgreSQL's 63 bytes.
var validTable = regexp.MustCompile(`^(?:([A-Za-z_]\w{0,62})\.)?([A-Za-z_]\w{0,53})$`)

// Schema returns the statements that create a store's table, for use with a
// migration tool and [Options.SkipCreate]. An empty table means the default.
func Schema(dialect Dialect, table string) ([]string, error) {
	r, err := dialect.replacer(table)
	if err != nil {
		return nil, wrap(err)
	}
	var statements []string
	for _, s := range schemas[dialect] {
		statements = append(statements, r.Replace(s))
	}
	return statements, nil
}

// replacer returns what turns each {word} into SQL.
func (d Dialect) replacer(table string) (*strings.Replacer, error) {
	if words[d] == nil {
		return nil, errors.New("unknown dialect; pass Postgres, MySQL or SQLite")
	}
	if table == "" {
		table = defaultTable
	}
	m := validTable.FindStringSubmatch(table)
	if m == nil || m[1] != "" && d == SQLite {
		return nil, fmt.Errorf("the table name %q must be 1 to 54 letters, digits or '_', not starting with a digit; except on SQLite, a schema and '.' may come first", table)
	}
	q := `"`
	if d == MySQL {
		q = "`"
	}
	quoted := q + strings.ReplaceAll(table, ".", q+"."+q) + q
	pairs := []string{"{table}", quoted, "{index}", q + m[2] + "_purge_at" + q}
	for _, w := range words[d] {
		pairs = append(pairs, strings.ReplaceAll(w, "{table}", quoted))
	}
	return strings.NewReplacer(pairs...), nil
}

// Errors are told apart by number, as a server may speak any language. SQLite's
// text is fixed.
var lostRace = regexp.MustCompile(`^Error (1213|1020)\b|database (table )?is locked`)

// contended reports whether a statement failed only because another was in its way.
func contended(err error) bool {
	var pg interface{ SQLState() string }
	if errors.As(err, &pg) {
		return pg.SQLState() == "40001" || pg.SQLState() == "40P01"
	}
	return lostRace.MatchString(err.Error())
}
