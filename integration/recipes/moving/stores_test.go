package moving

import (
	"database/sql"
	"testing"

	_ "github.com/go-sql-driver/mysql"
	_ "github.com/jackc/pgx/v5/stdlib"
	"github.com/redis/go-redis/v9"

	"github.com/idempotency/idempotency/integration/internal/servers"
	"github.com/idempotency/idempotency/redisstore"
	"github.com/idempotency/idempotency/sqlstore"
)

const pool = 16

type database struct {
	name, driver string
	start        func(...string) (*servers.Server, error)
	dialect      sqlstore.Dialect
	insert       string
	*sql.DB
}

var databases = []database{
	{name: "PostgreSQL", driver: "pgx", start: servers.Postgres, dialect: sqlstore.Postgres, insert: PostgresInsert},
	{name: "MariaDB", driver: "mysql", start: servers.MariaDB, dialect: sqlstore.MySQL, insert: MySQLInsert},
}

func (d database) open(t testing.TB) database {
	var err error
	d.DB, err = sql.Open(d.driver, servers.For(t, d.start).URL)
	must(t, err)
	t.Cleanup(func() { d.Close() })
	d.SetMaxOpenConns(pool)
	d.SetMaxIdleConns(pool)
	return d
}

func (d database) store(t testing.TB, namespace string) *sqlstore.Store {
	store, err := sqlstore.New(t.Context(), d.DB, d.dialect, namespace, nil)
	must(t, err)
	return store
}

func openRedis(t testing.TB, args ...string) *redis.Client {
	rdb := redis.NewClient(&redis.Options{Addr: servers.For(t, servers.Redis, args...).Addr, PoolSize: pool})
	t.Cleanup(func() { rdb.Close() })
	return rdb
}

func redisStore(t testing.TB, rdb *redis.Client, namespace string) *redisstore.Store {
	store, err := redisstore.New(t.Context(), redisstore.GoRedis(rdb), namespace, nil)
	must(t, err)
	return store
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
