package main

import (
	"context"
	"fmt"
	"os"
	"reflect"
	"regexp"
	"strings"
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
	t.Cleanup(cancel)
	l := lab{servers.For(t, servers.NATS), servers.For(t, servers.Postgres)}

	t.Run("every strategy keeps its guarantee", func(t *testing.T) {
		t.Parallel()
		var table strings.Builder
		if err := drill(ctx, &table, l, newPlan(400, 40, faults{kill: 1, terminate: 1, freeze: 1, darken: 1}, 1), 4); err != nil {
			t.Fatalf("%v\n%s", err, &table)
		}
		// With no dedupe, the 40 duplicates alone make two digits.
		const once = ` \| \d+ \| 0 \| 0 `
		for _, row := range []string{`no dedupe \| \d+ \| 0 \| \d\d+ `, `Wrap \| \d+ \| 0 `, "WrapTx" + once, "WrapIn" + once, "WrapBatchIn" + once} {
			if !regexp.MustCompile(row).MatchString(table.String()) {
				t.Errorf("no row matches %s:\n%s", row, &table)
			}
		}
	})

	t.Run("a frozen or dark worker's orders go to others", func(t *testing.T) {
		t.Parallel()
		for _, f := range []fault{freeze, darken} {
			p := newPlan(400, 0, faults{}, 1)
			for i := range p.messages {
				p.messages[i].Fail, p.messages[i].Stall = false, false
			}
			p.blows = []blow{{after: 100, fault: f}}
			if r, err := l.trial(ctx, p, "no dedupe"); err != nil || r.deliveries <= 400 || r.lost > 0 {
				t.Errorf("fault %d gave %+v, %v; want redeliveries and no loss", f, r, err)
			}
		}
	})

	t.Run("the count sees losses and doubles", func(t *testing.T) {
		s, err := l.newSite(ctx)
		if err != nil {
			t.Fatal(err)
		}
		defer s.close()
		if _, err := s.prepare(ctx, plan{}); err != nil {
			t.Fatal(err)
		}
		if _, err := s.db.ExecContext(ctx, "INSERT INTO ledger VALUES (1), (2), (2), (2), (5)"); err != nil {
			t.Fatal(err)
		}
		if r, err := s.count(ctx, 5); r != (result{lost: 2, twice: 1}) || err != nil {
			t.Errorf("got %+v, %v; want 2 lost and 1 twice", r, err)
		}
	})
}

func TestOnlyABrokenGuaranteeFails(t *testing.T) {
	for r, want := range map[result]string{{}: "[]", {lost: 1}: "[Wrap WrapTx WrapIn WrapBatchIn]", {twice: 1}: "[WrapTx WrapIn WrapBatchIn]"} {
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
	counts := faults{kill: 5, terminate: 1, freeze: 2, darken: 3}
	p := newPlan(2000, 200, counts, 1)
	if !reflect.DeepEqual(p, newPlan(2000, 200, counts, 1)) || reflect.DeepEqual(p, newPlan(2000, 200, counts, 2)) {
		t.Error("the seed does not decide the plan")
	}
	ids, fails, stalls, blows := map[string]bool{}, map[bool]int{}, map[bool]int{}, faults{}
	for _, o := range p.messages {
		ids[o.Meta.ID] = true
		fails[o.Fail]++
		stalls[o.Stall]++
	}
	for _, b := range p.blows {
		blows[b.fault]++
	}
	got := [...]int{len(ids), len(p.messages), fails[true], stalls[true], blows[kill], blows[terminate], blows[freeze], blows[darken]}
	if want := [...]int{2000, 2200, 100, 20, 5, 1, 2, 3}; got != want {
		t.Errorf("orders, messages, failures, stalls, kills, SIGTERMs, freezes and dark workers are %v, want %v", got, want)
	}
}
