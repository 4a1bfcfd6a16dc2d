// This worker is built inside a copy of the first release. It handles each line of its
// input as a message, and answers "began ID" from the handler and then "ended ID ERROR".
package main

import (
	"bufio"
	"context"
	"database/sql"
	"flag"
	"fmt"
	"log"
	"os"
	"time"

	_ "github.com/go-sql-driver/mysql"
	_ "github.com/jackc/pgx/v5/stdlib"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/sqlstore"
)

func main() {
	driver, dsn := flag.String("driver", "", ""), flag.String("dsn", "", "")
	table, ledger := flag.String("table", "", "of records"), flag.String("ledger", "", "the table of business rows")
	lease, pause := flag.Duration("lease", 0, ""), flag.Duration("pause", 0, "in the handler")
	attempts := flag.Int("attempts", 0, "")
	flag.Parse()

	db, err := sql.Open(*driver, *dsn)
	if err != nil {
		log.Fatal(err)
	}
	db.SetMaxOpenConns(16)
	dialect := map[string]sqlstore.Dialect{"pgx": sqlstore.Postgres, "mysql": sqlstore.MySQL}[*driver]
	store, err := sqlstore.New(context.Background(), db, dialect, "billing", &sqlstore.Options{Table: *table})
	if err != nil {
		log.Fatal(err)
	}
	guard := idempotency.Guard[string]{Store: store, Key: func(id string) string { return id }, Lease: *lease, Wait: time.Minute, MaxAttempts: *attempts}
	handle := sqlstore.WrapTx(guard, func(ctx context.Context, tx *sql.Tx, id string) error {
		_, err := tx.ExecContext(ctx, fmt.Sprintf("INSERT INTO %s VALUES ('%s')", *ledger, id))
		fmt.Println("began", id)
		time.Sleep(*pause)
		return err
	})
	for input := bufio.NewScanner(os.Stdin); input.Scan(); {
		go func(id string) { fmt.Println("ended", id, handle(context.Background(), id)) }(input.Text())
	}
}
