package main

import (
	"context"
	"database/sql"
	"errors"
	"path/filepath"
	"strings"

	_ "github.com/go-sql-driver/mysql"
	_ "github.com/jackc/pgx/v5/stdlib"
	"github.com/redis/go-redis/v9"
	_ "modernc.org/sqlite"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/integration/internal/servers"
	"github.com/idempotency/idempotency/redisstore"
	"github.com/idempotency/idempotency/sqlstore"
)

const poolSize = 16

var background = context.Background()

// A backend is a kind of server, with our store and check-then-record on it.
// Both start empty, on the same kind of client and pool.
type backend struct {
	name     string
	start    func(...string) (*servers.Server, error)
	store    func() idempotency.Claimer
	baseline func(handler) handler
}

func redisClient() *redis.Client {
	options := must(redis.ParseURL(*serverURL))
	options.PoolSize = poolSize
	client := redis.NewClient(options)
	check(client.FlushAll(background).Err())
	return client
}

var redisBackend = backend{
	name:  "Redis",
	start: func(...string) (*servers.Server, error) { return servers.Redis("--appendonly", "no") },
	store: func() idempotency.Claimer {
		return must(redisstore.New(background, redisstore.GoRedis(redisClient()), "bench", nil))
	},
	baseline: func(h handler) handler {
		client := redisClient()
		return checkRunRecord(
			func(id string) bool { return must(client.Exists(background, "idempotency:bench:"+id).Result()) == 1 },
			func(id string) { check(client.SetNX(background, "idempotency:bench:"+id, 1, day).Err()) }, h)
	},
}

type database struct {
	name, driver string
	dialect      sqlstore.Dialect
	start        func(...string) (*servers.Server, error)
	pool         int
	insert       string // into the baseline's table, unless the id is there
	settings     string // of the DSN
}

var (
	postgres = database{"PostgreSQL", "pgx", sqlstore.Postgres, servers.Postgres, poolSize, "INSERT INTO seen VALUES ($1) ON CONFLICT DO NOTHING", ""}
	mariaDB  = database{"MariaDB", "mysql", sqlstore.MySQL, servers.MariaDB, poolSize, "INSERT IGNORE INTO seen VALUES (?)", ""}
	sqlite   = database{"SQLite", "sqlite", sqlstore.SQLite, nil, 1, "INSERT OR IGNORE INTO seen VALUES (?)", "?_pragma=journal_mode(WAL)&_pragma=synchronous(FULL)"}
)

func (d database) sql(text string) string {
	if d.dialect == sqlstore.Postgres {
		return strings.ReplaceAll(text, "?", "$1")
	}
	return text
}

// open returns a pool on empty tables.
func (d database) open() *sql.DB {
	url := *serverURL
	if d.start == nil {
		url = filepath.Join(url, "bench.db")
	}
	db := must(sql.Open(d.driver, url+d.settings))
	db.SetMaxOpenConns(d.pool)
	db.SetMaxIdleConns(d.pool)
	return emptied(db)
}

func emptied(db *sql.DB) *sql.DB {
	for _, text := range []string{
		"DROP TABLE IF EXISTS idempotency_keys", "DROP TABLE IF EXISTS seen", "DROP TABLE IF EXISTS ledger",
		"CREATE TABLE seen (id VARCHAR(128) PRIMARY KEY)", "CREATE TABLE ledger (id VARCHAR(128))",
	} {
		must(db.ExecContext(background, text))
	}
	return db
}

func (d database) store(db *sql.DB) idempotency.Claimer {
	return must(sqlstore.New(background, db, d.dialect, "bench", nil))
}

func (d database) backend() backend {
	return backend{
		name:  d.name,
		start: d.start,
		store: func() idempotency.Claimer { return d.store(d.open()) },
		baseline: func(h handler) handler {
			db, query := d.open(), d.sql("SELECT 1 FROM seen WHERE id = ?")
			return checkRunRecord(func(id string) bool {
				err := db.QueryRowContext(background, query, id).Scan(new(int))
				if !errors.Is(err, sql.ErrNoRows) {
					check(err)
				}
				return err == nil
			}, func(id string) { must(db.ExecContext(background, d.insert, id)) }, h)
		},
	}
}
