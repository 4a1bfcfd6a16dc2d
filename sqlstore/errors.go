package sqlstore

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"fmt"
	"io"
	"net"
	"regexp"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/setup"
)

// A cause is what an error says of the database. Most errors have none.
type cause uint8

const (
	contended    cause = iota + 1 // another transaction was in the way
	locked                        // another still is
	readOnly                      // the server is no longer the primary
	disconnected                  // nobody knows how the last statement ended
	aborted                       // an earlier statement spoilt the transaction
	ended                         // there is no transaction
	pooled                        // a pooler lost track of a prepared statement
)

// Errors are told apart by code, as a server may speak any language. Those of
// PostgreSQL have five characters, and those of MySQL four.
var causeByCode = map[string]cause{
	"40001": contended, "40P01": contended, "1213": contended, "1020": contended,
	"55P03": locked, "1205": locked, "3572": locked,
	"25006": readOnly, "1290": readOnly, "1792": readOnly, "1836": readOnly,
	"57P01": disconnected, "57P02": disconnected, "08006": disconnected, "08P01": disconnected, "25P03": disconnected,
	"1053": disconnected, "1927": disconnected, "4031": disconnected,
	"25P02": aborted,
	"25P01": ended, "1305": ended,
	"42P05": pooled, "26000": pooled,
}

// A handler may have kept only an error's text. SQLite's and the drivers' own is fixed.
var (
	codeInText  = regexp.MustCompile(`SQLSTATE[ =](\w{5})|\bError (\d{4})(?: \(\w{5}\))?:|\bpq: .* \((\w{5})\)`)
	causeInText = map[cause]*regexp.Regexp{
		contended:    regexp.MustCompile(`database (table )?is locked`),
		disconnected: regexp.MustCompile(`conn closed|invalid connection`),
		aborted:      regexp.MustCompile(`conn busy`),
		ended:        regexp.MustCompile(`tx is closed|no such savepoint`),
	}
)

func causeOf(err error) cause {
	if err == nil {
		return 0
	}
	var coded interface{ SQLState() string }
	if errors.As(err, &coded) {
		return causeByCode[coded.SQLState()]
	} else if m := codeInText.FindStringSubmatch(err.Error()); m != nil {
		return causeByCode[m[1]+m[2]+m[3]]
	}
	for c, text := range causeInText {
		if text.MatchString(err.Error()) {
			return c
		}
	}
	for _, lost := range [...]error{driver.ErrBadConn, sql.ErrConnDone, io.EOF, io.ErrUnexpectedEOF, context.Canceled} {
		if errors.Is(err, lost) || errors.As(err, new(net.Error)) {
			return disconnected
		}
	}
	if errors.Is(err, sql.ErrTxDone) {
		return ended
	}
	return 0
}

func wrap(err error, claims ...idempotency.Claim) error {
	if causeOf(err) == pooled {
		err = fmt.Errorf("%w; behind a pooler such as PgBouncer before 1.21, add default_query_exec_mode=exec to pgx's DSN", err)
	}
	return setup.Wrap("sqlstore", err, claims...)
}
