package servers

import (
	"database/sql"
	"errors"
	"os"
	"strings"
	"testing"
	"time"

	_ "github.com/go-sql-driver/mysql"
	_ "github.com/jackc/pgx/v5/stdlib"
	"github.com/nats-io/nats.go"
	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/redis/go-redis/v9"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestDataSurvivesStopAndKill(t *testing.T) {
	for _, tc := range []struct {
		name  string
		start func(...string) (*Server, error)
		add   func(t *testing.T, url string) int // stores one more item and counts them
	}{
		{"Redis", Redis, addRedis},
		{"Postgres", Postgres, addSQL("pgx")},
		{"MariaDB", MariaDB, addSQL("mysql")},
		{"NATS", NATS, addNATS},
		{"RabbitMQ", RabbitMQ, addRabbitMQ},
	} {
		t.Run(tc.name, func(t *testing.T) {
			t.Parallel()
			began := time.Now()
			s := For(t, tc.start)
			t.Log("started in", time.Since(began))
			tc.add(t, s.URL)
			for i, end := range []func() error{s.Stop, s.Kill} {
				pids := append(descendants(s.proc.Pid), s.proc.Pid)
				must(t, end())
				for _, pid := range pids {
					if parent(pid) != 0 {
						t.Errorf("process %d survives", pid)
					}
				}
				began = time.Now()
				must(t, s.Start())
				t.Log("restarted in", time.Since(began))
				if got, want := tc.add(t, s.URL), i+2; got != want {
					t.Fatalf("%d items, want %d", got, want)
				}
			}
			must(t, s.Close())
			if _, err := os.Stat(s.dir); !errors.Is(err, os.ErrNotExist) {
				t.Errorf("directory after Close: %v", err)
			}
		})
	}
}

func TestClusterServesEverySlot(t *testing.T) {
	t.Parallel()
	began := time.Now()
	c := For(t, RedisCluster)
	t.Log("started in", time.Since(began))
	must(t, c[1].Kill())
	must(t, c[1].Start())
	client := redis.NewClusterClient(&redis.ClusterOptions{Addrs: c.Addrs()})
	defer client.Close()
	for _, key := range []string{"a", "b", "c"} { // one on each master
		must(t, client.Incr(t.Context(), key).Err())
	}
}

func TestFailedStartQuotesTheLog(t *testing.T) {
	_, err := Redis("--no-such-option", "1")
	if errors.Is(err, ErrNotInstalled) {
		t.Skip(err)
	}
	if err == nil || !strings.Contains(err.Error(), "no-such-option") {
		t.Fatalf("got %v", err)
	}
}

func addRedis(t *testing.T, url string) int {
	options, err := redis.ParseURL(url)
	must(t, err)
	client := redis.NewClient(options)
	defer client.Close()
	n, err := client.Incr(t.Context(), "items").Result()
	must(t, err)
	return int(n)
}

func addSQL(driver string) func(*testing.T, string) int {
	return func(t *testing.T, url string) (n int) {
		db, err := sql.Open(driver, url)
		must(t, err)
		defer db.Close()
		for _, statement := range []string{"CREATE TABLE IF NOT EXISTS items (n int)", "INSERT INTO items VALUES (1)"} {
			_, err = db.Exec(statement)
			must(t, err)
		}
		must(t, db.QueryRow("SELECT count(*) FROM items").Scan(&n))
		return n
	}
}

func addNATS(t *testing.T, url string) int {
	conn, err := nats.Connect(url)
	must(t, err)
	defer conn.Close()
	js, err := conn.JetStream()
	must(t, err)
	_, err = js.AddStream(&nats.StreamConfig{Name: "items"})
	must(t, err)
	ack, err := js.Publish("items", nil)
	must(t, err)
	return int(ack.Sequence)
}

func addRabbitMQ(t *testing.T, url string) int {
	conn, err := amqp.Dial(url)
	must(t, err)
	defer conn.Close()
	ch, err := conn.Channel()
	must(t, err)
	must(t, ch.Confirm(false))
	queue, err := ch.QueueDeclare("items", true, false, false, false, nil)
	must(t, err)
	confirm, err := ch.PublishWithDeferredConfirm("", "items", false, false, amqp.Publishing{DeliveryMode: amqp.Persistent})
	must(t, err)
	confirm.Wait()
	return queue.Messages + 1
}
