package main

import (
	"context"
	"fmt"
	"os"
	"reflect"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/idempotency/idempotency/integration/internal/servers"
)

func TestMain(m *testing.M) {
	if os.Getenv(workerEnv) != "" {
		main()
		return
	}
	m.Run()
}

func TestSmallDrill(t *testing.T) {
	ctx, cancel := context.WithTimeout(t.Context(), 5*time.Minute)
	defer cancel()
	natsURL, postgresURL := servers.For(t, servers.NATS).URL, servers.For(t, servers.Postgres).URL
	var table strings.Builder
	if err := drill(ctx, &table, newPlan(150, 15, 2, 1), natsURL, postgresURL); err != nil {
		t.Fatalf("%v\n%s", err, &table)
	}
	// With no dedupe, the 15 duplicates alone make two digits.
	for _, row := range []string{`no dedupe \| \d+ \| 0 \| \d\d+ `, `Wrap \| \d+ \| 0 `, `WrapTx \| \d+ \| 0 \| 0 `} {
		if !regexp.MustCompile(row).MatchString(table.String()) {
			t.Errorf("no row matches %s:\n%s", row, &table)
		}
	}

	t.Run("the count sees losses and doubles", func(t *testing.T) {
		s, err := connect(natsURL, postgresURL)
		if err != nil {
			t.Fatal(err)
		}
		defer s.close()
		if _, err := s.db.ExecContext(ctx, "TRUNCATE ledger; INSERT INTO ledger VALUES (1), (2), (2), (2), (5)"); err != nil {
			t.Fatal(err)
		}
		if r, err := s.count(ctx, 5); r != (result{lost: 2, twice: 1}) || err != nil {
			t.Errorf("got %+v, %v; want 2 lost and 1 twice", r, err)
		}
	})
}

func TestOnlyABrokenGuaranteeFails(t *testing.T) {
	for r, want := range map[result]string{{}: "[]", {lost: 1}: "[Wrap WrapTx]", {twice: 1}: "[WrapTx]"} {
		var failed []string
		for _, s := range strategies {
			if s.judge(r) != nil {
				failed = append(failed, s.name)
			}
		}
		if fmt.Sprint(failed) != want {
			t.Errorf("%+v fails %v, want %s", r, failed, want)
		}
	}
}

func TestPlanHasTheStatedFaults(t *testing.T) {
	p := newPlan(2000, 200, 5, 1)
	if !reflect.DeepEqual(p, newPlan(2000, 200, 5, 1)) || reflect.DeepEqual(p, newPlan(2000, 200, 5, 2)) {
		t.Error("the seed does not decide the plan")
	}
	ids, fails, stalls, signals := map[string]bool{}, map[bool]int{}, map[bool]int{}, map[syscall.Signal]int{}
	for _, o := range p.messages {
		ids[o.Meta.ID] = true
		fails[o.Fail]++
		stalls[o.Stall]++
	}
	for _, b := range p.blows {
		signals[b.signal]++
	}
	got := [...]int{len(ids), len(p.messages), fails[true], stalls[true], signals[syscall.SIGKILL], signals[syscall.SIGTERM]}
	if want := [...]int{2000, 2200, 100, 20, 5, 1}; got != want {
		t.Errorf("orders, messages, failures, stalls, kills and SIGTERMs are %v, want %v", got, want)
	}
}
