package integration

import (
	"context"
	"crypto/rand"
	"database/sql"
	"fmt"
	"net"
	"strings"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/integration/internal/servers"
	"github.com/idempotency/idempotency/redisstore"
	"github.com/idempotency/idempotency/sqlstore"
)

// Every password in these tests is made of this, so that a leak of a part shows.
const secretWord = "hunter2"

// wantRefusal checks that start fails by itself, naming the cause.
func wantRefusal(t *testing.T, cause string, start func(context.Context) error) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	err := start(ctx)
	if err == nil || ctx.Err() != nil || !strings.Contains(err.Error(), cause) || strings.Contains(err.Error(), secretWord) {
		t.Errorf("got the error %v; want one with %q and no password", err, cause)
	}
}

func (b backend) opening(address, namespace string) func(context.Context) error {
	return func(ctx context.Context) error {
		c, err := b.open(ctx, address, namespace, 0)
		if err == nil {
			return c.Close()
		}
		return err
	}
}

func (b backend) openDB(t *testing.T, address string) *sql.DB {
	t.Helper()
	db, err := sql.Open(b.driver, address)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = db.Close() })
	return db
}

// connectWith is connect for a SQL store with options.
func (b backend) connectWith(t *testing.T, address, namespace string, opts sqlstore.Options) connection {
	t.Helper()
	db := b.openDB(t, address)
	store, err := sqlstore.New(t.Context(), db, b.dialect, namespace, &opts)
	if err != nil {
		t.Fatal(err)
	}
	return connection{store, db, db}
}

func execAll(t *testing.T, db *sql.DB, statements ...string) {
	t.Helper()
	for _, s := range statements {
		if _, err := db.ExecContext(t.Context(), s); err != nil {
			t.Fatalf("%s: %v", s, err)
		}
	}
}

func schemaOf(t *testing.T, dialect sqlstore.Dialect, table string) []string {
	t.Helper()
	statements, err := sqlstore.Schema(dialect, table)
	if err != nil {
		t.Fatal(err)
	}
	return statements
}

func withParams(address, params string) string {
	if strings.Contains(address, "?") {
		return address + "&" + params
	}
	return address + "?" + params
}

func TestNewOnRedis(t *testing.T) {
	opening := func(opts redis.UniversalOptions, namespace string, ttl time.Duration) func(context.Context) error {
		return func(ctx context.Context) error {
			client := redis.NewUniversalClient(&opts)
			defer client.Close()
			_, err := redisstore.New(ctx, redisstore.GoRedis(client), namespace, &redisstore.Options{TTL: ttl})
			return err
		}
	}
	server := servers.For(t, servers.Redis, "--user", "app", "on", ">"+secretWord, "~idempotency:*", "+@all",
		"--user", "noscripts", "on", "nopass", "~*", "+@all", "-@scripting")
	right := redis.UniversalOptions{Addrs: []string{server.Addr}, Username: "app", Password: secretWord}
	wantErr(t, opening(right, "billing", time.Nanosecond)(t.Context()), nil)
	for _, namespace := range []string{"", "a:b", "{a}", "é", strings.Repeat("n", 129)} {
		wantRefusal(t, "namespace", opening(right, namespace, 0))
	}
	wantRefusal(t, "TTL", opening(right, "billing", -time.Second))
	wrong := right
	wrong.Password += "x"
	wantRefusal(t, "WRONGPASS", opening(wrong, "billing", 0))
	wrong.Username = "noscripts"
	wantRefusal(t, "NOPERM", opening(wrong, "billing", 0))

	host, port, _ := net.SplitHostPort(server.Addr)
	replica := servers.For(t, servers.Redis, "--replicaof", host, port)
	wantRefusal(t, "READONLY", opening(redis.UniversalOptions{Addrs: []string{replica.Addr}}, "billing", 0))

	wantErr(t, server.Stop(), nil)
	wantRefusal(t, "connection refused", opening(right, "billing", 0))
}

func TestNewOnSQL(t *testing.T) {
	eachAtOnce(t, func(t *testing.T, b backend) {
		started, address := b.start(t)
		db := b.openDB(t, address)
		opening := func(dialect sqlstore.Dialect, opts sqlstore.Options) func(context.Context) error {
			return func(ctx context.Context) error {
				_, err := sqlstore.New(ctx, db, dialect, "billing", &opts)
				return err
			}
		}

		t.Run("many workers on an empty database", func(t *testing.T) {
			atOnce(16, func(int) { wantErr(t, b.opening(address, "billing")(t.Context()), nil) })
			wantEqual(t, "test records left", countRows(t, db, "idempotency_keys"), 0)
		})
		t.Run("bad arguments", func(t *testing.T) {
			wantRefusal(t, "namespace", b.opening(address, "a b"))
			for _, table := range []string{"a b", "1a", `a"b`, "a`b", "a;b", "a.b.c", strings.Repeat("t", 55)} {
				wantRefusal(t, "table name", opening(b.dialect, sqlstore.Options{Table: table}))
			}
			for _, dialect := range []sqlstore.Dialect{0, sqlstore.Postgres, sqlstore.MySQL, sqlstore.SQLite} {
				if dialect != b.dialect {
					wantRefusal(t, "dialect", opening(dialect, sqlstore.Options{}))
					wantRefusal(t, "dialect", opening(dialect, sqlstore.Options{Table: "absent"}))
				}
			}
			wantRefusal(t, "absent", opening(b.dialect, sqlstore.Options{Table: "absent", SkipCreate: true}))
		})
		t.Run("wrong tables", func(t *testing.T) {
			for table, edit := range map[string]*strings.Replacer{
				"other_columns": strings.NewReplacer("tally", "total"),
				"no_key":        strings.NewReplacer(",\n  PRIMARY KEY (id, namespace)", "", "WITHOUT ROWID", ""),
				"id_alone":      strings.NewReplacer("KEY (id, namespace)", "KEY (id)"),
				"unique_id":     strings.NewReplacer("KEY (id, namespace)", "KEY (id, namespace), UNIQUE (id)"),
				"narrow":        strings.NewReplacer("(129)", "(64)", "bytea ", "varchar(64) ", "BLOB ", "BLOB CHECK (length(id) <= 64) "),
			} {
				execAll(t, db, edit.Replace(schemaOf(t, b.dialect, table)[0]))
				wantRefusal(t, table, opening(b.dialect, sqlstore.Options{Table: table}))
			}
		})
		if b.dialect == sqlstore.MySQL {
			t.Run("wrong MySQL tables", func(t *testing.T) {
				for table, edit := range map[string]*strings.Replacer{
					"no_transactions": strings.NewReplacer("InnoDB", "MyISAM"),
					"any_case":        strings.NewReplacer("id          VARBINARY(129)", "id VARCHAR(129) CHARACTER SET latin1"),
				} {
					execAll(t, db, edit.Replace(schemaOf(t, b.dialect, table)[0]))
					wantRefusal(t, table, opening(b.dialect, sqlstore.Options{Table: table}))
				}
			})
		}
		if b.dialect != sqlstore.SQLite {
			t.Run("rights", func(t *testing.T) { testRights(t, b, address) })
		}
		t.Run("table names", func(t *testing.T) {
			execAll(t, db, schemaOf(t, b.dialect, "migrated")...)
			all := []sqlstore.Options{{Table: "migrated", SkipCreate: true}, {Table: "Order"}, {Table: strings.Repeat("t", 54)}}
			if b.dialect != sqlstore.SQLite {
				execAll(t, db, "CREATE SCHEMA app")
				all = append(all, sqlstore.Options{Table: "app.select"})
			}
			for _, opts := range all {
				c := b.connectWith(t, address, "billing", opts)
				c.db.SetMaxOpenConns(1)
				contendForIDs(t, []idempotency.Guard[string]{c.guard()}, func() {})
				wantErr(t, c.store.Remember(t.Context(), "id"), nil)
				wantErr(t, c.store.Forget(t.Context(), "id"), nil)
				wantSeen(t, c.store, "id", false)
			}
		})
		t.Run("sessions", func(t *testing.T) { testSessions(t, b, address) })
		if b.dialect == sqlstore.SQLite {
			wantRefusal(t, "unable to open", b.opening(address+".absent/store.db", "billing"))
			wantRefusal(t, "readonly", b.opening("file:"+address+"?mode=ro", "billing"))
			return
		}
		t.Run("addresses", func(t *testing.T) {
			addr := started[0].Addr
			host, port, _ := net.SplitHostPort(addr)
			causes := map[string]string{
				"postgres://nobody:%s@" + addr + "/postgres?sslmode=disable":                    "nobody",
				"postgres://nobody:%s@" + addr + "x/postgres":                                   "port",
				"postgres://nobody:%s/%s@" + addr + "/postgres":                                 "",
				"postgres://nobody:%s#%s@" + addr + "/postgres":                                 "",
				"postgres://nobody:%s%zz %s@" + addr + "/postgres":                              "",
				"postgres://postgres@" + addr + "/postgres?password=%s&sslmode=nonsense":        "sslmode",
				"host=" + host + " port=" + port + " password='%s %s":                           "unterminated",
				"host=" + host + " port=" + port + " password=%s %s":                            "",
				"host=" + host + " port=" + port + ` password='%s\' %s' connect_timeout=sooner`: "connect_timeout",
			}
			if b.dialect == sqlstore.MySQL {
				causes = map[string]string{
					"root:%s@tcp(" + addr + ")/test":                "Access denied",
					"root:%s(" + addr + ")/test":                    "unknown network",
					"root:%stcp(" + addr + ")/test":                 "unknown network",
					address + "?completion_type=CHAIN":              "completion_type",
					address + "?completion_type=2":                  "completion_type",
					address + "?autocommit=0":                       "autocommit",
					address + "?" + isolated(b, "READ-UNCOMMITTED"): "READ-UNCOMMITTED",
				}
			}
			for dsn, cause := range causes {
				dsn = strings.ReplaceAll(dsn, "%s", secretWord)
				db, err := sql.Open(b.driver, dsn)
				if err != nil {
					continue // the driver has refused it, and there is nothing to pass to New
				}
				wantErr(t, db.Close(), nil)
				wantRefusal(t, cause, b.opening(dsn, "billing"))
			}
			wantErr(t, started[0].Stop(), nil)
			wantRefusal(t, "connection refused", b.opening(address, "billing"))
		})
	}, sqlBackends...)
}

// testRights takes each right on the table away in turn.
func testRights(t *testing.T, b backend, address string) {
	execAll(t, b.openDB(t, address), "CREATE DATABASE private") // on MariaDB, anybody may use the database test
	address = onDatabase(address, "private")
	db, rights := b.connect(t, address, "billing").db, []string{"SELECT", "INSERT", "UPDATE", "DELETE"}
	address = strings.NewReplacer("postgres@", "app@", "root@", "app@").Replace(address)
	execAll(t, db, "CREATE USER app", "GRANT "+strings.Join(rights, ", ")+" ON idempotency_keys TO app")
	for _, right := range rights {
		execAll(t, db, "REVOKE "+right+" ON idempotency_keys FROM app")
		wantRefusal(t, "denied", b.opening(address, "billing"))
		execAll(t, db, "GRANT "+right+" ON idempotency_keys TO app")
	}
	contendForIDs(t, b.replicaGuards(t, address, 2), func() {})
}

// isolated returns the parameter that sets a session's default isolation.
func isolated(b backend, level string) string {
	if b.dialect == sqlstore.MySQL {
		name := "tx_isolation" // MariaDB before 11.1 has only this name, and MySQL only the other
		if servers.IsMySQL() {
			name = "transaction_isolation"
		}
		return name + "=%27" + level + "%27"
	}
	return "default_transaction_isolation=" + strings.ReplaceAll(level, "-", "%20")
}

// testSessions runs two workers whose driver or session settings are unusual.
func testSessions(t *testing.T, b backend, address string) {
	both := func(params string) [2]string { return [2]string{params, params} }
	settings := map[sqlstore.Dialect][][2]string{
		sqlstore.Postgres: {
			{"timezone=Pacific/Kiritimati", "timezone=Pacific/Pago_Pago"},
			both(isolated(b, "REPEATABLE-READ")), both(isolated(b, "SERIALIZABLE")),
			both("lc_messages=de_DE.UTF-8&" + isolated(b, "SERIALIZABLE")),
		},
		sqlstore.MySQL: {
			{"time_zone=%27%2B13:00%27", "time_zone=%27-11:00%27"},
			both(isolated(b, "READ-COMMITTED")), both(isolated(b, "SERIALIZABLE")),
			both("lc_messages=%27ja_JP%27"), both("clientFoundRows=true"), both("interpolateParams=true"),
			both("sql_mode=%27ANSI,NO_BACKSLASH_ESCAPES%27&sql_safe_updates=1"),
		},
		sqlstore.SQLite: {both("_pragma=busy_timeout(10000)&_pragma=journal_mode(WAL)&_txlock=immediate")},
	}[b.dialect]
	switch b.name {
	case "pgx":
		settings = append(settings, both("default_query_exec_mode=exec"), both("default_query_exec_mode=simple_protocol"))
	case "pq":
		settings = append(settings, both("binary_parameters=yes"))
	}
	for _, params := range settings {
		t.Run(params[0], func(t *testing.T) {
			namespace := rand.Text()
			one, other := b.connect(t, withParams(address, params[0]), namespace), b.connect(t, withParams(address, params[1]), namespace)
			contendForIDs(t, []idempotency.Guard[string]{one.guard(), other.guard()}, func() {})
			contendForRows(t, newTxLedger(t, one.db), one, other)

			// Any skew between sessions would be hours.
			wantErr(t, one.store.Remember(t.Context(), "one"), nil)
			wantErr(t, other.store.Remember(t.Context(), "other"), nil)
			now := time.Now().Add(24 * time.Hour).UnixMilli()
			wantEqual(t, "records with another expiry", countRows(t, one.db,
				fmt.Sprintf("idempotency_keys WHERE namespace = '%s' AND ABS(held_until - %d) > 600000", namespace, now)), 0)
		})
	}
}

func TestInMemorySQLiteNeedsOneConnection(t *testing.T) {
	b := backend{driver: "sqlite", dialect: sqlstore.SQLite}
	wantRefusal(t, "use a file", b.opening(":memory:", "billing"))
	db := b.openDB(t, ":memory:")
	db.SetMaxOpenConns(1)
	_, err := sqlstore.New(t.Context(), db, b.dialect, "billing", nil)
	wantErr(t, err, nil)
}
