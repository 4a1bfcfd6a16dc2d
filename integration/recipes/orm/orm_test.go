package orm

import (
	"context"
	"database/sql"
	"errors"
	"io"
	"strings"
	"sync"
	"testing"

	"github.com/jmoiron/sqlx"
	"github.com/uptrace/bun"
	"github.com/uptrace/bun/dialect/pgdialect"
	"github.com/uptrace/bun/driver/pgdriver"
	"gorm.io/driver/postgres"
	"gorm.io/gorm"
	"gorm.io/gorm/logger"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/integration/internal/servers"
	"github.com/idempotency/idempotency/sqlstore"
)

func noFault(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func closeLater[C io.Closer](t *testing.T, c C) C {
	t.Cleanup(func() { _ = c.Close() })
	return c
}

func openDB(t *testing.T, dsn string) *sql.DB {
	db, err := sql.Open("pgx", dsn)
	noFault(t, err)
	return closeLater(t, db)
}

func openGORM(t *testing.T, dsn string, prepare bool) *gorm.DB {
	db, err := gorm.Open(postgres.New(postgres.Config{Conn: openDB(t, dsn)}), &gorm.Config{PrepareStmt: prepare, Logger: logger.Discard})
	noFault(t, err)
	return db
}

// The table has no key, so a second write would show. It refuses a negative amount at
// once, and the amount 0 at the commit.
const schema = `CREATE TABLE amounts (cents bigint PRIMARY KEY);
INSERT INTO amounts VALUES (100);
CREATE TABLE payments (id text, cents bigint CHECK (cents >= 0) REFERENCES amounts DEFERRABLE INITIALLY DEFERRED)`

func TestRecipes(t *testing.T) {
	dsn := servers.For(t, servers.Postgres).URL
	admin := openDB(t, dsn)
	_, err := admin.Exec(schema)
	noFault(t, err)
	pool, store, err := OpenPgx(t.Context(), dsn)
	noFault(t, err)
	defer pool.Close()
	batches := WithPgxBatches(pool, store)
	wantRows := func(t *testing.T, id string, want int) {
		t.Helper()
		var got, recorded int
		noFault(t, admin.QueryRow("SELECT count(*) FROM payments WHERE id = $1", id).Scan(&got))
		// Rows that one transaction wrote have one xmin.
		noFault(t, admin.QueryRow(`SELECT count(*) FROM payments p, idempotency_keys k
			WHERE p.id = $1 AND k.id = p.id::bytea AND k.state = 'done' AND k.xmin = p.xmin`, id).Scan(&recorded))
		if got != want || recorded != want {
			t.Errorf("%s has %d rows, %d of them committed with its record; want %d", id, got, recorded, want)
		}
	}

	for name, recipe := range map[string]func(*testing.T) (Handler, error){
		"sqlc":          func(*testing.T) (Handler, error) { return WithSqlc(pool, store, &Queries{pool}), nil },
		"GORM":          func(t *testing.T) (Handler, error) { return WithGORM(t.Context(), openGORM(t, dsn, false)) },
		"GORM prepared": func(t *testing.T) (Handler, error) { return WithGORM(t.Context(), openGORM(t, dsn, true)) },
		"sqlx":          func(t *testing.T) (Handler, error) { return WithSqlx(t.Context(), sqlx.NewDb(openDB(t, dsn), "pgx")) },
		"bun": func(t *testing.T) (Handler, error) {
			db := sql.OpenDB(pgdriver.NewConnector(pgdriver.WithDSN(dsn)))
			return WithBun(t.Context(), closeLater(t, bun.NewDB(db, pgdialect.New())))
		},
	} {
		t.Run(name, func(t *testing.T) {
			handle, err := recipe(t)
			noFault(t, err)
			for cents, code := range map[int64]string{-1: "23514", 0: "23503"} {
				if err := handle(t.Context(), Payment{name, cents}); err == nil || !strings.Contains(err.Error(), code) {
					t.Errorf("%d cents: got %v, want the error %s", cents, err, code)
				}
			}
			wantRows(t, name, 0)
			var copies sync.WaitGroup
			for range 40 {
				copies.Go(func() {
					if err := handle(t.Context(), Payment{name, 100}); err != nil {
						t.Error(err)
					}
				})
			}
			copies.Wait()
			wantRows(t, name, 1)
		})
	}

	t.Run("pgx batches", func(t *testing.T) {
		poll := []Payment{{"a", 100}, {"b", 100}, {"a", 100}, {"c", -1}, {"d", 100}}
		if n, err := batches(t.Context(), poll); n != 3 || err == nil {
			t.Errorf("got %d, %v; want 3 and an error", n, err)
		}
		wantRows(t, "d", 0)
		poll[3].Cents = 100
		_, err := batches(t.Context(), poll)
		noFault(t, err)
		for _, p := range poll {
			wantRows(t, p.ID, 1)
		}
	})

	t.Run("GORM's nested transactions", func(t *testing.T) {
		declined := errors.New("declined")
		guard := idempotency.Guard[Payment]{Store: store, Key: paymentID}
		handle := sqlstore.WrapIn(guard, gormTransactor{openGORM(t, dsn, false)}, func(_ context.Context, tx *gorm.DB, p Payment) error {
			if err := tx.Transaction(func(tx *gorm.DB) error { return errors.Join(tx.Create(&p).Error, declined) }); !errors.Is(err, declined) {
				return err
			}
			return tx.Create(&p).Error
		})
		noFault(t, handle(t.Context(), Payment{"nested", 100}))
		wantRows(t, "nested", 1)
	})
}
