package integration

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/redisstore"
	"github.com/idempotency/idempotency/sqlstore"
)

// Users' servers hold records like those in testdata/format1, so the files never
// change: another format gets another directory. Each has these ids, in the
// namespace "stored": done, printed, 200 x's, failed, running and lapsed.
var formatLongID = strings.Repeat("x", 200)

func formatFixture(t *testing.T, name, separator string) []string {
	text, err := os.ReadFile("testdata/format1/" + name)
	if err != nil {
		t.Fatal(err)
	}
	return strings.Split(strings.TrimSuffix(string(text), separator), separator)
}

func TestFormat1OnRedis(t *testing.T) {
	each(t, func(t *testing.T, b backend) {
		_, address := b.start(t)
		client := b.redisClient(t, address)
		do := func(name []string, key string, args ...string) string {
			commands := []redisstore.Command{{Name: name, Key: key, Args: args}}
			client.Do(t.Context(), commands)
			wantErr(t, commands[0].Err, nil)
			return commands[0].Reply
		}
		writeFormat1(t, b.connect(t, address, "written"))
		for _, line := range formatFixture(t, "redis.txt", "\n") {
			var key, value string
			var life int
			if _, err := fmt.Sscanf(line, "%q %q %d", &key, &value, &life); err != nil {
				t.Fatal(err)
			}
			do([]string{"SET"}, key, value, "PX", strconv.Itoa(life))
			written := strings.Replace(key, "stored", "written", 1)
			wantEqual(t, written, do([]string{"GET"}, written), value)
			left, _ := strconv.Atoi(do([]string{"EVAL", "return tostring(redis.call('PTTL', KEYS[1]))", "1"}, written))
			if max(left-life, life-left) > 600_000 {
				t.Errorf("%q has %d ms to live, want about %d", written, left, life)
			}
		}
		unknown := map[string]string{"newer": "2:done:", "state": "1:gone:", "garbled": "1:open:x:1:"}
		for id, value := range unknown {
			do([]string{"SET"}, "idempotency:stored:"+id, value)
		}
		do([]string{"EVAL", "redis.call('LPUSH', KEYS[1], 1)", "1"}, "idempotency:stored:list")
		readFormat1(t, b.connect(t, address, "stored"), "newer", "state", "garbled", "list")
	}, "go-redis", "rueidis")
}

func TestFormat1OnSQL(t *testing.T) {
	files := map[sqlstore.Dialect]string{sqlstore.Postgres: "postgres.sql", sqlstore.MySQL: "mysql.sql", sqlstore.SQLite: "sqlite.sql"}
	eachAtOnce(t, func(t *testing.T, b backend) {
		_, address := b.borrow(t)
		db, fixture := b.openDB(t, address), formatFixture(t, files[b.dialect], ";\n")
		wantEqual(t, "Schema", strings.Join(schemaOf(t, b.dialect, ""), ";\n"), strings.Join(fixture[:len(fixture)-1], ";\n"))
		execAll(t, db, fixture...)
		literal := "X'%x'"
		if b.dialect == sqlstore.Postgres {
			literal = `'\x%x'`
		}
		unknown := "INSERT INTO idempotency_keys VALUES (" + literal + ", 'stored', %d, '%s', 0, 0, NULL, %d, 4102444800000)"
		stored := dumpRecords(t, db, "stored")
		execAll(t, db, fmt.Sprintf(unknown, "newer", 2, "done", int64(4102444800000)), fmt.Sprintf(unknown, "state", 1, "gone", 0))

		written := b.connect(t, address, "written")
		writeFormat1(t, written)
		wantEqual(t, "rows written", dumpRecords(t, db, "written"), stored)
		readFormat1(t, b.connect(t, address, "stored"), "newer", "state")
	}, sqlBackends...)
}

// dumpRecords shows rows with each time reduced to whether it is still to come.
func dumpRecords(t *testing.T, db *sql.DB, namespace string) (dump string) {
	rows, err := db.QueryContext(t.Context(),
		"SELECT id, format, state, token, tally, fingerprint, held_until, purge_at FROM idempotency_keys WHERE namespace = '"+namespace+"' ORDER BY id")
	if err != nil {
		t.Fatal(err)
	}
	defer rows.Close()
	for soon := time.Now().Add(time.Minute).UnixMilli(); rows.Next(); {
		var id, state, fingerprint []byte
		var format, token, tally, heldUntil, purgeAt int64
		wantErr(t, rows.Scan(&id, &format, &state, &token, &tally, &fingerprint, &heldUntil, &purgeAt), nil)
		dump += fmt.Sprintf("\n%q %d %s %d %d %q %v %v", id, format, state, token, tally, fingerprint, heldUntil > soon, purgeAt > soon)
	}
	wantErr(t, rows.Err(), nil)
	return dump
}

// writeFormat1 brings about the records of the fixtures.
func writeFormat1(t *testing.T, c connection) {
	var runs runCounter
	ctx, g := t.Context(), c.guard()
	wantErr(t, g.Wrap(runs.handle)(ctx, "done"), nil)
	wantErr(t, c.store.Remember(ctx, formatLongID), nil)
	for range 2 {
		wantErr(t, g.Wrap(decline)(ctx, "failed"), errDeclined)
	}
	g.Fingerprint = func(string) string { return "v\x00\xff" }
	wantErr(t, g.Wrap(runs.handle)(ctx, "printed"), nil)
	for id, lease := range map[string]time.Duration{"running": time.Hour, "lapsed": time.Millisecond} {
		wantErr(t, c.store.Claim(ctx, []idempotency.Claim{{ID: id, Token: 7, Add: 1000}}, lease), nil)
	}
}

// readFormat1 checks what the fixtures mean to a guard, and that unknown records
// are errors for their own ids alone.
func readFormat1(t *testing.T, c connection, unknown ...string) {
	var event idempotency.Event
	ctx, g := t.Context(), c.guard()
	g.Wait, g.Observe = -1, func(_ context.Context, e idempotency.Event) { event = e }
	for _, step := range [][3]string{
		{"done", "any", "skipped 0"}, {formatLongID, "", "skipped 0"}, {formatLongID + "x", "", "ran 1"},
		{"printed", "v\x00\xff", "skipped 0"}, {"printed", "v", "refused 0"},
		{"failed", "", "ran 3"}, {"running", "", "in_flight 0"}, {"lapsed", "", "ran 2"}, {unknown[0], "", "unavailable 0"},
	} {
		g.Fingerprint = func(string) string { return step[1] }
		_ = g.Wrap(new(runCounter).handle)(ctx, step[0])
		wantEqual(t, step[0], fmt.Sprint(event.Outcome, event.Attempt), step[2])
	}

	var group []idempotency.Claim
	for i, id := range append([]string{"done", "new"}, unknown...) {
		group = append(group, idempotency.Claim{ID: id, Token: int64(100 + i)})
	}
	wantErr(t, errors.Join(c.store.Claim(ctx, group, time.Minute), group[0].Err, group[1].Err), nil)
	wantEqual(t, "the done id", group[0].State, idempotency.Done)
	wantEqual(t, "the new id", group[1].State, idempotency.Acquired)
	for _, claim := range group[2:] {
		forgetErr := c.store.Forget(ctx, claim.ID)
		seen, err := c.store.Seen(ctx, claim.ID)
		if claim.Err == nil || claim.State == idempotency.Done || forgetErr == nil || seen || err == nil {
			t.Errorf("Claim gave %+v, Forget %v, and Seen %v, %v; want errors", claim, forgetErr, seen, err)
		}
	}
}
