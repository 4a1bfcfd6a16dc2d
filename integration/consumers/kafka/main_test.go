package main

import (
	"os"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/stdlib"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/idempotency/idempotency/integration/consumers/internal/consumertest"
	"github.com/idempotency/idempotency/integration/internal/servers"
	"github.com/idempotency/idempotency/sqlstore"
)

func TestMain(m *testing.M) {
	retryDelay = consumertest.RetryDelay
	consumertest.Main(m, main)
}

// TestConsumer runs its cases all at once, whatever -parallel is, as they mostly wait
// for leases and heartbeats. Apart from retryDelay, the program's settings are its own.
func TestConsumer(t *testing.T) {
	t.Parallel()
	postgres := servers.For(t, servers.Postgres, "fsync=off")
	var cases sync.WaitGroup
	for name, test := range map[string]func(*testing.T, *shop){
		"a poll is one transaction":           oneTransaction,
		"a replay writes nothing":             replay,
		"bad records are parked":              badRecords,
		"a failing record is retried":         failingRecord,
		"a broken table parks nothing":        brokenTable,
		"a long lock costs no attempt":        longLock,
		"failed parking keeps the record":     failedParking,
		"a failed commit is made up for":      failedCommit,
		"aborted records are left out":        abortedRecords,
		"a rebalance waits for the batch":     rebalance,
		"an evicted member writes no copy":    eviction,
		"a kill in mid-batch loses nothing":   kill,
		"a signal lets the batch finish":      terminate,
		"a bad start-up is reported":          badStart,
		"the docs give a consumer to measure": followDocs,
	} {
		cases.Go(func() { t.Run(name, func(t *testing.T) { test(t, newShop(t, postgres)) }) })
	}
	cases.Wait()
}

func TestDatabaseCrashInMidBatchLosesNothing(t *testing.T) {
	t.Parallel()
	postgres := servers.For(t, servers.Postgres)
	s := newShop(t, postgres)
	s.holdAt("a50")
	s.publish(0, orders("a", 100)...)
	s.start()
	s.waitUntilHeld()
	must(t, postgres.Kill())
	s.publish(1, orders("b", 100)...)
	time.Sleep(time.Second)
	s.wantCommitted(0, 0)

	must(t, postgres.Start())
	s.db.Reset()
	s.wantCommitted(100, 100)
	s.wantOnce(200)
}

func oneTransaction(_ *testing.T, s *shop) {
	s.publish(0, slices.Concat(orders("a", 100), orders("a", 10))...)
	s.publish(1, orders("b", 50)...)
	s.start()
	s.wantCommitted(110, 50)
	s.want("SELECT count(*) FROM orders GROUP BY xmin::text ORDER BY 1", "50", "100")
	s.wantOnce(150)
}

func replay(_ *testing.T, s *shop) {
	s.publish(0, append(orders("a", 700), "garbage", `{"id":"free","cents":0}`)...) // more than one poll
	s.publish(1, slices.Concat(orders("b", 50), orders("a", 50))...)
	for range 2 {
		stop := s.start()
		s.wantCommitted(702, 100)
		stop()
		s.wantOnce(750, "700", "701")
		s.rewind()
	}
}

func badRecords(_ *testing.T, s *shop) {
	s.publish(0, slices.Concat(orders("a", 10), []string{
		`{"id":"free","cents":0}`,
		`{"id":"nul\u0000","cents":100}`,
		`{"id":"text","cents":"100"}`,
		`{"cents":100}`,
		`{"id":"a0","cents":999}`,
	}, orders("b", 10))...)
	s.produce(s.producer,
		&kgo.Record{Key: []byte("tombstone")},
		&kgo.Record{Key: []byte{0}, Value: []byte{0xff, 0}, Headers: []kgo.RecordHeader{{Key: "\x00", Value: []byte{0xff}}}})
	s.start()
	s.wantCommitted(27, 0)
	s.wantOnce(20, "10", "11", "12", "13", "14", "25", "26")
	s.want("SELECT substring(error FROM '23514|22021|cannot unmarshal|no key.$|other content|end of JSON|invalid character') FROM parked_records ORDER BY kafka_offset",
		"23514", "22021", "cannot unmarshal", `no key"`, "other content", "end of JSON", "invalid character")
	s.want("SELECT key, value, headers::text FROM parked_records WHERE kafka_offset = 26", `[0] [255 0] [{"Key":"\u0000","Value":"/w=="}]`)

	s.publish(0, `{"id":"free","cents":1}`) // mended, and sent again
	s.wantCommitted(28, 0)
	s.want("SELECT cents FROM orders WHERE id = 'free'", "1")
}

func failingRecord(t *testing.T, s *shop) {
	s.exec("CREATE SEQUENCE tries")
	s.onInsert("a3", "IF nextval('tries') < 6 THEN RAISE 'not yet'; END IF")
	s.onInsert("a7", "RAISE 'never'")
	s.publish(0, orders("a", 10)...)
	began := time.Now()
	s.start()
	s.wantCommitted(10, 0)
	s.wantOnce(9, "7")
	if took := time.Since(began); took < 4*retryDelay {
		t.Errorf("five attempts took %v, want a pause of %v between them", took, retryDelay)
	}
}

func brokenTable(_ *testing.T, s *shop) {
	s.exec("CREATE SEQUENCE tries")
	s.onInsert("a5", "PERFORM nextval('tries'); PERFORM FROM missing")
	s.publish(0, orders("a", 10)...)
	s.start()
	s.want("SELECT last_value > 5 FROM tries", "true") // more than MaxAttempts
	s.publish(1, orders("b", 10)...)
	s.wantCommitted(0, 10)
	s.wantOnce(10)

	s.exec("CREATE TABLE missing ()")
	s.wantCommitted(10, 10)
	s.wantOnce(20)
}

func longLock(t *testing.T, s *shop) {
	release := s.holdAt("a0")
	s.publish(0, orders("a", 1)...)
	s.start()
	s.waitUntilHeld()
	s.publish(1, orders("b", 1)...)
	s.wantCommitted(0, 1) // so the poll that met the lock has given up
	store, err := sqlstore.New(t.Context(), stdlib.OpenDBFromPool(s.db), sqlstore.Postgres, group, nil)
	must(t, err)
	if record, err := store.Lookup(t.Context(), "a0"); err != nil || record.Failures != 0 {
		t.Errorf("the order's record is %+v, %v; want no failures", record, err)
	}

	release()
	s.wantCommitted(1, 1)
	s.wantOnce(2)
}

func failedParking(_ *testing.T, s *shop) {
	s.exec("CREATE SEQUENCE tries; ALTER TABLE parked_records ADD CONSTRAINT broken CHECK (nextval('tries') < 0)")
	s.publish(0, orders("a", 1)[0], "garbage", orders("b", 1)[0])
	s.publish(1, orders("c", 1)[0], orders("d", 1)[0], `{"id":"free","cents":0}`, orders("e", 1)[0])
	s.start()
	s.want("SELECT last_value > 4 FROM tries", "true")
	s.wantCommitted(1, 2)
	s.wantOnce(3)

	s.exec("ALTER TABLE parked_records DROP CONSTRAINT broken")
	s.wantCommitted(3, 4)
	s.wantOnce(5, "1", "2")
}

func failedCommit(_ *testing.T, s *shop) {
	refused := s.count(kfake.Fault{Keys: []kmsg.Key{kmsg.OffsetCommit}, Err: kerr.UnknownServerError})
	s.publish(0, orders("a", 10)...)
	s.start()
	refused(1)
	s.wantCommitted(0, 0)
	s.publish(0, orders("b", 10)...)
	s.wantCommitted(20, 0)
	s.wantOnce(20)
}

func abortedRecords(t *testing.T, s *shop) {
	producer := s.client(kgo.TransactionalID("shop"))
	must(t, producer.BeginTransaction())
	s.produce(producer, kgo.StringRecord(orders("aborted", 1)[0]))
	must(t, producer.EndTransaction(t.Context(), kgo.TryAbort))
	s.publish(0, orders("a", 1)...)
	s.start()
	s.wantCommitted(3, 0) // the abort's marker has an offset too
	s.want("SELECT id FROM orders", "a0")
}

func rebalance(_ *testing.T, s *shop) {
	release := s.holdAt("a50")
	s.publish(0, orders("a", 100)...)
	stopFirst := s.start()
	s.waitUntilHeld()
	joined := s.count(kfake.Fault{Keys: []kmsg.Key{kmsg.JoinGroup}, Observe: true, Count: -1})
	s.start()
	joined(2) // once for a member id, and once with it
	told := s.count(kfake.Fault{Keys: []kmsg.Key{kmsg.Heartbeat}, Observe: true, Count: -1})
	told(1)
	s.wantCommitted(0, 0)

	release()
	s.publish(0, orders("a", 150)...)
	s.publish(1, orders("b", 100)...)
	s.wantGroup(1, 1)
	s.publish(1, orders("b", 150)...)
	s.wantCommitted(250, 250)
	stopFirst()
	s.publish(0, orders("a", 200)...)
	s.publish(1, orders("b", 200)...)
	s.wantCommitted(450, 450)
	s.wantOnce(400)
}

// eviction gives a partition to a second member while the first is still writing it.
func eviction(_ *testing.T, s *shop) {
	release := s.holdAt("a50")
	s.publish(0, orders("a", 100)...)
	s.start()
	s.waitUntilHeld()
	s.evict()
	s.start()
	s.wantGroup(2)
	time.Sleep(time.Second) // for the second member to meet the first one's claims
	s.wantCommitted(0, 0)

	release()
	s.wantCommitted(100, 0)
	s.wantOnce(100)
}

func kill(t *testing.T, s *shop) {
	release := s.holdAt("b50")
	s.publish(0, orders("a", 10)...)
	victim := s.command(os.Args[0])
	must(t, victim.Start())
	s.wantCommitted(10, 0)
	s.publish(0, orders("b", 100)...)
	s.waitUntilHeld()
	must(t, victim.Process.Kill())
	_ = victim.Wait()
	release()
	s.wantCommitted(10, 0)
	s.wantOnce(10)

	s.evict()
	s.start()
	s.wantCommitted(110, 0)
	s.wantOnce(110)
}

func terminate(t *testing.T, s *shop) {
	release := s.holdAt("a50")
	s.publish(0, orders("a", 100)...)
	cmd := s.command(os.Args[0])
	must(t, cmd.Start())
	s.waitUntilHeld()
	must(t, cmd.Process.Signal(syscall.SIGTERM))
	time.Sleep(retryDelay) // for the signal to arrive
	release()
	must(t, cmd.Wait())
	s.wantCommitted(100, 0)
	s.wantOnce(100)
	s.wantGroup()
}

func badStart(t *testing.T, s *shop) {
	noArgs, noKafka := s.command(os.Args[0]), s.command(os.Args[0])
	noArgs.Args = noArgs.Args[:1]
	if out, err := noArgs.CombinedOutput(); err == nil || !strings.Contains(string(out), "usage") {
		t.Errorf("with no arguments: %v, %q", err, out)
	}
	s.kafka.Close()
	if out, err := noKafka.CombinedOutput(); err == nil || !strings.Contains(string(out), "reaching Kafka") {
		t.Errorf("with no broker: %v, %q", err, out)
	}
}
