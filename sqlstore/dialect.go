package sqlstore

import (
	"cmp"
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

var dialects = map[Dialect]*dialect{Postgres: &postgres, MySQL: &mysql, SQLite: &sqlite}

// A dialect is all that differs between databases.
type dialect struct {
	schema []string // the id leads the key, so that no plan can walk a whole namespace
	quote  string   // around a name
	bytes  string   // the format of a literal
	words  []string // pairs: a {word} of the shared statements, and its SQL

	// New asks these. Each may be empty.
	home     string // returns the schema that the table is in
	settings string // returns the name and value of each setting that the store cannot work with
	variant  string // returns a row if the server is really the next dialect
	next     *dialect

	// claim makes the rows that are missing, takes those that were released, renews those
	// that it owns, and returns them all. Without it, a claim reads first and then inserts.
	claim  func(s *Store, rs []*request, lease int64) statement
	record func(s *Store, rs []*request) statement

	// commit records rs in the handler's transaction, and counts the rows that were open.
	commit func(s *Store, rs []*request) statement

	begin        []string // start each transaction
	standing     []string // one fails if that transaction has ended
	commitChecks bool     // commit has no effect either then
	errorsAbort  bool     // a failed statement may end a transaction, and not only spoil it

	// Where errors abort, these give the error of the session's last statement again.
	keepLastError  []string
	raiseLastError string

	lockProbe string // ends a read that fails if a row is locked, where a write would wait
	hangUp    string // makes the server close the session
	embedded  bool   // there is no server, and one writer at a time
}

const defaultTable = "idempotency_keys"

// Short enough that the index's name fits PostgreSQL's 63 bytes.
var validTable = regexp.MustCompile(`^(?:([A-Za-z_]\w{0,62})\.)?([A-Za-z_]\w{0,53})$`)

// Schema returns the statements that create a store's table, for use with a
// migration tool and [Options.SkipCreate]. An empty table means the default.
func Schema(dialect Dialect, table string) ([]string, error) {
	t, err := newTable(dialect, table)
	if err != nil {
		return nil, wrap(err)
	}
	var statements []string
	for _, text := range t.dialect.schema {
		statements = append(statements, t.words.Replace(text))
	}
	return statements, nil
}

func newTable(kind Dialect, name string) (*table, error) {
	d := dialects[kind]
	if d == nil {
		return nil, errors.New("unknown dialect; pass Postgres, MySQL or SQLite")
	}
	m := validTable.FindStringSubmatch(cmp.Or(name, defaultTable))
	if m == nil || m[1] != "" && d.embedded {
		return nil, fmt.Errorf("the table name %q must be 1 to 54 letters, digits or '_', not starting with a digit; except on SQLite, a schema and '.' may come first", name)
	}
	t := &table{name: m[2]}
	t.speak(d, m[1])
	return t, nil
}

// speak sets the table's dialect and its schema, which may be empty.
func (t *table) speak(d *dialect, schema string) {
	quote := func(name string) string {
		return d.quote + strings.ReplaceAll(name, d.quote, d.quote+d.quote) + d.quote
	}
	name := quote(t.name)
	if schema != "" {
		name = quote(schema) + "." + name
	}
	pairs := []string{"{table}", name, "{index}", quote(t.name + "_purge_at")}
	for _, word := range d.words {
		pairs = append(pairs, strings.ReplaceAll(word, "{table}", name))
	}
	t.dialect, t.schema, t.words = d, schema, strings.NewReplacer(pairs...)
}
