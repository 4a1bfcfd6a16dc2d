package storetest

import (
	"context"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/model"
)

func TestModel(t *testing.T) {
	Run(t, func(*testing.T) idempotency.Store { return &model.Claimer{} })
}

// rewriting is a plain store that changes ids on the way in.
type rewriting struct {
	idempotency.InMemoryStore
	rewrite func(string) string
}

func (s *rewriting) Seen(ctx context.Context, id string) (bool, error) {
	return s.InMemoryStore.Seen(ctx, s.rewrite(id))
}

func (s *rewriting) Remember(ctx context.Context, id string) error {
	return s.InMemoryStore.Remember(ctx, s.rewrite(id))
}

func (s *rewriting) Forget(ctx context.Context, id string) error {
	return s.InMemoryStore.Forget(ctx, s.rewrite(id))
}

type recordsOnSeen struct{ idempotency.InMemoryStore }

func (s *recordsOnSeen) Seen(ctx context.Context, id string) (bool, error) {
	seen, _ := s.InMemoryStore.Seen(ctx, id)
	return seen, s.Remember(ctx, id)
}

type neverForgets struct{ idempotency.InMemoryStore }

func (*neverForgets) Forget(context.Context, string) error { return nil }

type misspelt struct{ idempotency.InMemoryStore }

func (*misspelt) Claim(context.Context, []idempotency.Claim) error { return nil }

// tampering is a Claimer that spoils a record just before one kind of call.
type tampering struct {
	model.Claimer
	before string
	spoil  func(*idempotency.Claim, *model.Record)
}

func (s *tampering) tamper(call string, claims []idempotency.Claim) {
	for i := 0; i < len(claims) && call == s.before; i++ {
		s.Edit(claims[i].ID, func(r *model.Record) { s.spoil(&claims[i], r) })
	}
}

func (s *tampering) Claim(ctx context.Context, claims []idempotency.Claim, lease time.Duration) error {
	s.tamper("Claim", claims)
	return s.Claimer.Claim(ctx, claims, lease)
}

func (s *tampering) Renew(ctx context.Context, claims []idempotency.Claim, lease time.Duration) error {
	s.tamper("Renew", claims)
	return s.Claimer.Renew(ctx, claims, lease)
}

func (s *tampering) Finish(ctx context.Context, claims []idempotency.Claim) error {
	s.tamper("Finish", claims)
	return s.Claimer.Finish(ctx, claims)
}

func (s *tampering) Forget(ctx context.Context, id string) error {
	s.tamper("Forget", []idempotency.Claim{{ID: id}})
	return s.Claimer.Forget(ctx, id)
}

// verdict notes failures without failing the test.
type verdict struct {
	testing.TB
	failed atomic.Bool
}

func (v *verdict) Errorf(string, ...any) { v.failed.Store(true) }
func (v *verdict) Failed() bool          { return v.failed.Load() }

func TestBrokenStoresFail(t *testing.T) {
	type (
		claim  = idempotency.Claim
		record = model.Record
	)
	rewrite := func(f func(string) string) idempotency.Store { return &rewriting{rewrite: f} }
	tamper := func(before string, f func(*claim, *record)) idempotency.Store {
		return &tampering{before: before, spoil: f}
	}
	const exact = "ids are any bytes, compared exactly"
	for _, c := range []struct {
		fault, rule string
		store       idempotency.Store
	}{
		{"embeds a Claimer as a Store", "claims are not hidden", struct{ idempotency.Store }{&model.Claimer{}}},
		{"has the wrong Claim", "claims are not hidden", &misspelt{}},
		{"ignores case", exact, rewrite(strings.ToLower)},
		{"trims spaces", exact, rewrite(strings.TrimSpace)},
		{"truncates", exact, rewrite(func(id string) string { return id[:min(len(id), 255)] })},
		{"stops at NUL", exact, rewrite(func(id string) string { return strings.Split(id, "\x00")[0] })},
		{"repairs UTF-8", exact, rewrite(func(id string) string { return strings.ToValidUTF8(id, "\ufffd") })},
		{"records on Seen", "only Remember records an id", &recordsOnSeen{}},
		{"never forgets", "Forget removes one id", &neverForgets{}},
		{"grants every claim", "one of many takes a new id", tamper("Claim", func(c *claim, r *record) { c.Token = max(r.Token, c.Token); r.Until = time.Time{} })},
		{"forgets a running claim", "a claim holds others off", tamper("Forget", func(_ *claim, r *record) { *r = record{} })},
		{"refuses a replay", "a claim sent twice counts once", tamper("Claim", func(_ *claim, r *record) { r.Token = 1 })},
		{"never lapses", "a lapsed lease is taken over", tamper("Claim", func(_ *claim, r *record) { r.Until = r.Until.Add(time.Hour) })},
		{"lets anyone release", "a lapsed lease is taken over", tamper("Finish", func(c *claim, r *record) { r.Token = c.Token })},
		{"lets anyone renew", "the owner renews", tamper("Renew", func(c *claim, r *record) { r.Token = c.Token })},
		{"drops the tally", "a release frees the id and keeps the tally", tamper("Claim", func(_ *claim, r *record) { r.Tally = 0 })},
		{"reopens on release", "done stays done", tamper("Finish", func(_ *claim, r *record) { r.Done = false })},
		{"drops the fingerprint", "done stays done", tamper("Claim", func(_ *claim, r *record) { r.Fingerprint = "" })},
		{"records only for the owner", "success is always recorded", tamper("Finish", func(c *claim, r *record) {
			if r.Token != c.Token {
				c.State = 0
			}
		})},
	} {
		t.Run(c.fault, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				rules := slices.Concat(storeRules, claimRules)
				v := &verdict{TB: t}
				rules[slices.IndexFunc(rules, func(r rule) bool { return r.name == c.rule })].check(subject{t: v, store: c.store})
				if !v.Failed() {
					t.Errorf("the rule %q passed", c.rule)
				}
			})
		})
	}
}
