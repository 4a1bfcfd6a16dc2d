package integration

import (
	"context"
	"database/sql"
	"errors"
	"path/filepath"
	"testing"

	"github.com/redis/go-redis/v9"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/integration/internal/servers"
	"github.com/idempotency/idempotency/redisstore"
	"github.com/idempotency/idempotency/sqlstore"
)

// The docs quote these functions.

type Payment struct {
	Meta  struct{ ID string }
	Cents int
}

func manualRedis(ctx context.Context, addr string) (idempotency.Store, error) {
	rdb := redis.NewClient(&redis.Options{Addr: addr, PoolSize: 16, ContextTimeoutEnabled: true})
	store, err := redisstore.New(ctx, redisstore.GoRedis(rdb), "billing", nil)
	context.AfterFunc(ctx, func() { _ = rdb.Close() })
	return store, err
}

func manualTx(ctx context.Context, url string) (func(context.Context, Payment) error, error) {
	db, err := sql.Open("pgx", url) // import _ "github.com/jackc/pgx/v5/stdlib"
	if err != nil {
		return nil, err
	}
	db.SetMaxOpenConns(16)
	db.SetMaxIdleConns(16)
	store, err := sqlstore.New(ctx, db, sqlstore.Postgres, "billing", nil)
	if err != nil {
		return nil, err
	}
	handler := sqlstore.WrapTx(idempotency.Guard[Payment]{Store: store},
		func(ctx context.Context, tx *sql.Tx, p Payment) error {
			_, err := tx.ExecContext(ctx, "INSERT INTO ledger (cents) VALUES ($1)", p.Cents)
			return err
		})
	context.AfterFunc(ctx, func() { _ = db.Close() })
	return handler, nil
}

func manualBatchTx(store *sqlstore.Store) func(context.Context, []Payment) (int, error) {
	handler := sqlstore.WrapBatchTx(idempotency.Guard[Payment]{Store: store},
		func(ctx context.Context, tx *sql.Tx, payments []Payment) error {
			cents := make([]int, len(payments))
			for i, p := range payments {
				cents[i] = p.Cents
			}
			_, err := tx.ExecContext(ctx, "INSERT INTO ledger (cents) SELECT unnest($1::int[])", cents)
			return err
		})
	return handler
}

func manualSQLite(path string) (*sql.DB, error) {
	db, err := sql.Open("sqlite", path+"?_pragma=journal_mode(WAL)&_pragma=busy_timeout(5000)")
	if err != nil {
		return nil, err
	}
	db.SetMaxOpenConns(2)
	return db, nil
}

func TestManualSQLite(t *testing.T) {
	db, err := manualSQLite(filepath.Join(t.TempDir(), "seen.db"))
	noFault(t, err)
	defer db.Close()
	var mode string
	noFault(t, db.QueryRowContext(t.Context(), "PRAGMA journal_mode").Scan(&mode))
	wantEqual(t, "journal mode", mode, "wal")
}

func TestManual(t *testing.T) {
	ctx, p := t.Context(), Payment{Cents: 5}
	p.Meta.ID = "1"

	store, err := manualRedis(ctx, servers.For(t, servers.Redis).Addr)
	if err != nil {
		t.Fatal(err)
	}
	cents := 0
	h := idempotency.Wrap(store, func(_ context.Context, p Payment) error { cents += p.Cents; return nil })
	if err := errors.Join(h(ctx, p), h(ctx, p)); err != nil || cents != 5 {
		t.Errorf("Wrap charged %d cents, with error %v", cents, err)
	}

	url := servers.For(t, servers.Postgres).URL
	db, err := sql.Open("pgx", url)
	if err != nil {
		t.Fatal(err)
	}
	defer db.Close()
	if h, err = manualTx(ctx, url); err != nil {
		t.Fatal(err)
	}
	_, err = db.ExecContext(ctx, "CREATE TABLE ledger (cents int)")
	if err = errors.Join(err, h(ctx, p), h(ctx, p), db.QueryRowContext(ctx, "SELECT sum(cents) FROM ledger").Scan(&cents)); err != nil || cents != 5 {
		t.Errorf("WrapTx charged %d cents, with error %v", cents, err)
	}

	shared, err := sqlstore.New(ctx, db, sqlstore.Postgres, "billing", nil)
	noFault(t, err)
	next := Payment{Cents: 7}
	next.Meta.ID = "2"
	_, err = manualBatchTx(shared)(ctx, []Payment{p, next, next})
	if err = errors.Join(err, db.QueryRowContext(ctx, "SELECT sum(cents) FROM ledger").Scan(&cents)); err != nil || cents != 12 {
		t.Errorf("WrapBatchTx brought the sum to %d cents, with error %v", cents, err)
	}
}
