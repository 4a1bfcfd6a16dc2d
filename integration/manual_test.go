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
	rdb := redis.NewClient(&redis.Options{Addr: addr, ContextTimeoutEnabled: true})
	store, err := redisstore.New(ctx, redisstore.GoRedis(rdb), "billing", nil)
	context.AfterFunc(ctx, func() { _ = rdb.Close() })
	return store, err
}

func manualTx(ctx context.Context, db *sql.DB) (func(context.Context, Payment) error, error) {
	store, err := sqlstore.New(ctx, db, sqlstore.Postgres, "billing", nil)
	if err != nil {
		return nil, err
	}
	handler := sqlstore.WrapTx(idempotency.Guard[Payment]{Store: store},
		func(ctx context.Context, tx *sql.Tx, p Payment) error {
			_, err := tx.ExecContext(ctx, "INSERT INTO ledger (cents) VALUES ($1)", p.Cents)
			return err
		})
	return handler, nil
}

func manualSQLite(path string) (*sql.DB, error) {
	db, err := sql.Open("sqlite", path+"?_pragma=journal_mode(WAL)&_pragma=busy_timeout(5000)")
	return db, err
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

	db, err := sql.Open("pgx", servers.For(t, servers.Postgres).URL)
	if err != nil {
		t.Fatal(err)
	}
	defer db.Close()
	if h, err = manualTx(ctx, db); err != nil {
		t.Fatal(err)
	}
	_, err = db.ExecContext(ctx, "CREATE TABLE ledger (cents int)")
	if err = errors.Join(err, h(ctx, p), h(ctx, p), db.QueryRowContext(ctx, "SELECT sum(cents) FROM ledger").Scan(&cents)); err != nil || cents != 5 {
		t.Errorf("WrapTx charged %d cents, with error %v", cents, err)
	}
}
