package main

import (
	"cmp"
	"context"
	"crypto/rand"
	"database/sql"
	"errors"
	"fmt"
	"math"
	"path/filepath"
	"strings"
	"time"

	_ "github.com/go-sql-driver/mysql"
	_ "github.com/jackc/pgx/v5/stdlib"
	"github.com/redis/go-redis/v9"
	_ "modernc.org/sqlite"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/integration/internal/servers"
	"github.com/idempotency/idempotency/redisstore"
	"github.com/idempotency/idempotency/sqlstore"
)

var background = context.Background()

// A backend is a kind of server, with our store and check-then-record on it.
// Both start empty, on the same kind of client and pool.
type backend struct {
	name     string
	start    func() (*servers.Server, error)
	store    func() idempotency.Store
	baseline func() handler
}

func redisClient() *redis.Client {
	client := redis.NewClient(must(redis.ParseURL(*serverURL)))
	check(client.FlushAll(background).Err())
	return client
}

var redisBackend = backend{
	name:  "Redis",
	start: func() (*servers.Server, error) { return servers.Redis("--appendonly", "no") },
	store: func() idempotency.Store {
		return must(redisstore.New(background, redisstore.GoRedis(redisClient()), "bench", nil))
	},
	baseline: func() handler {
		client := redisClient()
		return checkRunRecord(
			func(id string) bool { return must(client.Exists(background, "idempotency:bench:"+id).Result()) == 1 },
			func(id string) { check(client.SetNX(background, "idempotency:bench:"+id, 1, day).Err()) }, succeed)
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
	postgres = database{"PostgreSQL", "pgx", sqlstore.Postgres, servers.Postgres, 16, "INSERT INTO seen VALUES ($1) ON CONFLICT DO NOTHING", ""}
	mariaDB  = database{"MariaDB", "mysql", sqlstore.MySQL, servers.MariaDB, 16, "INSERT IGNORE INTO seen VALUES (?)", ""}
	sqlite   = database{"SQLite", "sqlite", sqlstore.SQLite, nil, 1, "INSERT OR IGNORE INTO seen VALUES (?)", "?_pragma=journal_mode(WAL)&_pragma=synchronous(FULL)"}
)

func (d database) server() (*servers.Server, error) { return d.start() }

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
	for _, text := range []string{
		"DROP TABLE IF EXISTS idempotency_keys", "DROP TABLE IF EXISTS seen", "DROP TABLE IF EXISTS ledger",
		"CREATE TABLE seen (id VARCHAR(128) PRIMARY KEY)", "CREATE TABLE ledger (id VARCHAR(128))",
	} {
		must(db.ExecContext(background, text))
	}
	return db
}

func (d database) store(db *sql.DB) idempotency.Store {
	return must(sqlstore.New(background, db, d.dialect, "bench", nil))
}

func (d database) backend() backend {
	b := backend{name: d.name, store: func() idempotency.Store { return d.store(d.open()) }}
	if d.start != nil {
		b.start = d.server
	}
	b.baseline = func() handler {
		db, query := d.open(), d.sql("SELECT 1 FROM seen WHERE id = ?")
		return checkRunRecord(func(id string) bool {
			err := db.QueryRowContext(background, query, id).Scan(new(int))
			if !errors.Is(err, sql.ErrNoRows) {
				check(err)
			}
			return err == nil
		}, func(id string) { must(db.ExecContext(background, d.insert, id)) }, succeed)
	}
	return b
}

// steady returns the microseconds per message of about a second's work, after a
// warm-up that opens connections and finds the pace.
func steady(pass func([]string) float64) float64 {
	ids := traffic(uuids, 1000)
	for i := range ids {
		ids[i] = rand.Text() + "-warming-up"
	}
	pass(ids)
	pace := pass(received(traffic(ulids, 1000)))
	return pass(traffic(uuids, max(1000, int(float64(time.Second)/pace)))) / 1e3
}

func workers(name string, n int, newHandler func() handler) contender {
	return contender{name, func() float64 {
		h := newHandler()
		return steady(func(ids []string) float64 { return deliver(h, ids, n) })
	}}
}

const baseline = "check-then-record"

func (b backend) ours() handler { return idempotency.Wrap(b.store(), succeed) }

func (b backend) rows(crowdTarget, batchTarget, loneTarget float64) []row {
	batches := contender{"ours", func() float64 {
		h := guard{Store: b.store()}.WrapBatch(succeedAll)
		return steady(func(ids []string) float64 { return deliverBatches(h, ids, 100) })
	}}
	several := func(n int, target float64) row {
		return row{fmt.Sprintf("%s, %d workers", b.name, n), "µs", target, b.start, []contender{workers("ours", n, b.ours), workers(baseline, n, b.baseline)}}
	}
	return []row{
		several(64, crowdTarget), several(16, 0), several(4, 0), several(2, 0),
		{b.name + ", batches of 100", "µs", batchTarget, b.start, []contender{batches, workers(baseline, 1, b.baseline)}},
		b.lone(loneTarget),
	}
}

func (b backend) lone(target float64) row {
	return row{b.name + ", 1 worker", "µs", target, b.start, []contender{
		workers("ours", 1, b.ours), workers(baseline, 1, b.baseline), workers("our store's two calls alone", 1, b.bare),
	}}
}

// bare claims and records with no guard around it: the least that a delivery can cost.
func (b backend) bare() handler {
	store := b.store().(idempotency.Claimer)
	return func(ctx context.Context, m envelope) error {
		claims := []idempotency.Claim{{ID: m.Meta.ID, Token: math.MaxInt64, Add: 1000}}
		if err := store.Claim(ctx, claims, 15*time.Second); err != nil || claims[0].State != idempotency.Acquired {
			return cmp.Or(err, claims[0].Err)
		}
		claims[0].State = idempotency.Done
		return cmp.Or(store.Finish(ctx, claims), claims[0].Err)
	}
}

func (b backend) loads() []row {
	rows := []row{
		tenfold(b.name+", 10,000 handlers in flight", "µs", 10_000, func(n int) float64 { return inFlight(b.store(), distinct(uuids, n)) / 1e3 }),
		tenfold(b.name+", 1,000 copies of one id", "µs", 1000, func(n int) float64 { return copies(b.store(), n) / 1e3 }),
	}
	for i := range rows {
		rows[i].server = b.start
	}
	return rows
}

func (d database) wrapTx(name string, n int) row {
	insert := d.sql("INSERT INTO ledger VALUES (?)")
	write := func(ctx context.Context, tx *sql.Tx, m envelope) error {
		_, err := tx.ExecContext(ctx, insert, m.Meta.ID)
		return err
	}
	return row{name: d.name + ", WrapTx, " + name, unit: "µs", server: d.backend().start, contenders: []contender{
		workers("ours", n, func() handler { return sqlstore.WrapTx(guard{Store: d.store(d.open())}, write) }),
		workers("inbox transaction", n, func() handler {
			db := d.open()
			return func(ctx context.Context, m envelope) error {
				tx := must(db.BeginTx(ctx, nil))
				if must(must(tx.ExecContext(ctx, d.insert, m.Meta.ID)).RowsAffected()) == 0 {
					return tx.Rollback()
				}
				return errors.Join(write(ctx, tx, m), tx.Commit())
			}
		}),
	}}
}

// sweeping has 64 workers on a table that is being cleaned of 5M expired rows.
func sweeping() row {
	return row{name: "PostgreSQL, 64 workers, cleaning 5M rows", unit: "µs", server: postgres.server, contenders: []contender{
		workers("ours", 64, func() handler {
			db := postgres.open()
			store := postgres.store(db)
			must(db.ExecContext(background, `INSERT INTO idempotency_keys
				SELECT convert_to(md5(n::text), 'UTF8'), 'bench', 1, 'done', 0, 0, NULL, n, n FROM generate_series(1, 5000000) n`))
			must(db.ExecContext(background, "CHECKPOINT"))
			return idempotency.Wrap(store, succeed)
		}),
		workers("ours, empty", 64, postgres.backend().ours),
	}}
}

// interpolating has a lone worker on a driver that prepares no statement.
func interpolating() row {
	d := mariaDB
	d.name, d.settings = "MariaDB with interpolateParams", "?interpolateParams=true"
	return d.backend().lone(0)
}

func serverRows() (rows []row) {
	rows = append(redisBackend.rows(2, 10, 0.85), redisBackend.loads()...)
	rows = append(append(rows, postgres.backend().rows(3, 10, 0.85)...), postgres.backend().loads()...)
	rows = append(append(rows, mariaDB.backend().rows(0, 0, 0)...), sqlite.backend().rows(0, 0, 0)...)
	for _, d := range []database{postgres, mariaDB, sqlite} {
		rows = append(rows, d.wrapTx("64 workers", 64), d.wrapTx("1 worker", 1))
	}
	return append(rows, sweeping(), interpolating())
}
