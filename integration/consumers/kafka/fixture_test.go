package main

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/idempotency/idempotency/integration/consumers/internal/consumertest"
	"github.com/idempotency/idempotency/integration/internal/servers"
)

var must = consumertest.Must

const partitions = 2

// A shop is a Kafka cluster and a database, both private to a test.
type shop struct {
	t        *testing.T
	kafka    *kfake.Cluster
	producer *kgo.Client
	url      string
	db       *pgxpool.Pool
}

// newShop makes a database on the server, with the program's tables.
func newShop(t *testing.T, postgres *servers.Server) *shop {
	name := strings.ToLower(t.Name()[strings.LastIndex(t.Name(), "/")+1:])
	admin, err := pgx.Connect(t.Context(), postgres.URL)
	must(t, err)
	defer admin.Close(t.Context())
	_, err = admin.Exec(t.Context(), "CREATE DATABASE "+pgx.Identifier{name}.Sanitize())
	must(t, err)

	s := &shop{t: t, url: postgres.URL + "&dbname=" + name}
	s.db, err = pgxpool.New(t.Context(), s.url)
	must(t, err)
	t.Cleanup(s.db.Close)
	schema, err := os.ReadFile("schema.sql")
	must(t, err)
	s.exec(string(schema))
	s.kafka, err = kfake.NewCluster(kfake.SeedTopics(partitions, topic))
	must(t, err)
	t.Cleanup(s.kafka.Close)
	s.producer = s.client()
	return s
}

func (s *shop) client(opts ...kgo.Opt) *kgo.Client {
	client, err := kgo.NewClient(append(opts, kgo.SeedBrokers(s.kafka.ListenAddrs()...),
		kgo.DefaultProduceTopic(topic), kgo.RecordPartitioner(kgo.ManualPartitioner()), kgo.ManualFlushing())...)
	must(s.t, err)
	s.t.Cleanup(client.Close)
	return client
}

func (s *shop) exec(sql string) {
	s.t.Helper()
	_, err := s.db.Exec(s.t.Context(), sql)
	must(s.t, err)
}

// orders returns the bodies of n orders, whose ids are prefix0, prefix1 and so on.
func orders(prefix string, n int) (bodies []string) {
	for i := range n {
		bodies = append(bodies, fmt.Sprintf(`{"id":"%s%d","cents":100}`, prefix, i))
	}
	return bodies
}

// publish sends the bodies together, so that one poll gets them all.
func (s *shop) publish(partition int32, bodies ...string) {
	var records []*kgo.Record
	for _, body := range bodies {
		records = append(records, &kgo.Record{Partition: partition, Value: []byte(body)})
	}
	s.produce(s.producer, records...)
}

func (s *shop) produce(client *kgo.Client, records ...*kgo.Record) {
	sent := kgo.AbortingFirstErrPromise(client)
	for _, r := range records {
		client.Produce(s.t.Context(), r, sent.Promise())
	}
	must(s.t, client.Flush(s.t.Context()))
	must(s.t, sent.Err())
}

// start runs the program in the test's own process.
func (s *shop) start() (stop func()) {
	return consumertest.Start(s.t, func(ctx context.Context) error { return run(ctx, s.kafka.ListenAddrs(), s.url) })
}

// command prepares a program to run as a process of its own, for the length of the test.
func (s *shop) command(program string) *exec.Cmd {
	cmd := exec.CommandContext(s.t.Context(), program, strings.Join(s.kafka.ListenAddrs(), ","), s.url)
	cmd.Env = append(os.Environ(), "IDEMPOTENCY_TEST_MAIN=1")
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	return cmd
}

// onInsert has the database run a PL/pgSQL statement before it inserts an order.
func (s *shop) onInsert(id, statement string) {
	s.exec(fmt.Sprintf(`
		CREATE FUNCTION on_%[1]s() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN %[2]s; RETURN NEW; END $$;
		CREATE TRIGGER on_%[1]s BEFORE INSERT ON orders FOR EACH ROW WHEN (NEW.id = '%[1]s') EXECUTE FUNCTION on_%[1]s()`, id, statement))
}

// holdAt stalls the transaction that inserts an order, until release.
func (s *shop) holdAt(id string) (release func()) {
	s.onInsert(id, "PERFORM pg_advisory_xact_lock(1)")
	conn, err := pgx.Connect(s.t.Context(), s.url)
	must(s.t, err)
	_, err = conn.Exec(s.t.Context(), "SELECT pg_advisory_lock(1)")
	must(s.t, err)
	release = func() { conn.Close(context.Background()) }
	s.t.Cleanup(release)
	return release
}

func (s *shop) waitUntilHeld() {
	s.t.Helper()
	s.want("SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'advisory'", "1")
}

// want waits until a query gives these rows, each with its columns joined by spaces.
func (s *shop) want(query string, rows ...string) {
	s.t.Helper()
	consumertest.Eventually(s.t, query, func() []string {
		result, _ := s.db.Query(s.t.Context(), query)
		got, err := pgx.CollectRows(result, func(row pgx.CollectableRow) (string, error) {
			values, err := row.Values()
			return strings.TrimSpace(fmt.Sprintln(values...)), err
		})
		must(s.t, err)
		return got
	}, rows...)
}

// wantOnce checks that n orders are written, each once, and the parked offsets.
func (s *shop) wantOnce(n int, parked ...string) {
	s.t.Helper()
	s.want("SELECT count(*), count(DISTINCT id) FROM orders", fmt.Sprint(n, n))
	s.want("SELECT kafka_offset FROM parked_records ORDER BY 1", parked...)
}

// wantCommitted waits for each partition's committed offset.
func (s *shop) wantCommitted(offsets ...int64) {
	s.t.Helper()
	consumertest.Eventually(s.t, "committed offsets", func() []int64 {
		got := make([]int64, partitions)
		if info := s.kafka.GroupInfo(group); info != nil {
			for partition, commit := range info.Commits[topic] {
				got[partition] = commit.Offset
			}
		}
		return got
	}, offsets...)
}

// wantGroup waits until the group's members have this many partitions each.
func (s *shop) wantGroup(shares ...int) {
	s.t.Helper()
	consumertest.Eventually(s.t, "partitions of each member", func() (got []int) {
		for _, m := range s.kafka.GroupInfo(group).Members {
			got = append(got, m.NumAssigned())
		}
		return got
	}, shares...)
}

// evict removes the group's only member, as the end of its session would after 45 seconds.
func (s *shop) evict() {
	request := kmsg.NewPtrLeaveGroupRequest()
	request.Group = group
	request.Members = []kmsg.LeaveGroupRequestMember{{MemberID: s.kafka.GroupInfo(group).Members[0].MemberID}}
	response, err := request.RequestWith(s.t.Context(), s.producer)
	must(s.t, err)
	must(s.t, kerr.ErrorForCode(response.Members[0].ErrorCode))
}

// rewind sets the offsets of a stopped group to 0.
func (s *shop) rewind() {
	request := kmsg.NewPtrOffsetCommitRequest()
	request.Group = group
	request.Topics = []kmsg.OffsetCommitRequestTopic{{Topic: topic, TopicID: s.kafka.TopicInfo(topic).TopicID,
		Partitions: []kmsg.OffsetCommitRequestTopicPartition{{Partition: 0, LeaderEpoch: -1}, {Partition: 1, LeaderEpoch: -1}}}}
	_, err := request.RequestWith(s.t.Context(), s.producer)
	must(s.t, err)
	s.wantCommitted(0, 0)
}

// count starts counting requests of one kind. The function that it returns waits for n.
func (s *shop) count(fault kfake.Fault) (wait func(n int)) {
	hits := s.kafka.Fault(fault)
	return func(n int) {
		s.t.Helper()
		ctx, cancel := context.WithTimeout(s.t.Context(), time.Minute)
		defer cancel()
		must(s.t, hits.Wait(ctx, n))
	}
}
