package storetest

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/short"
	"github.com/idempotency/idempotency/internal/wiring"
)

// lookalikes are ids that collations, encodings, parsers and length limits confuse.
func lookalikes() []string {
	noise := make([]byte, 10_000) // random, as a database may compress anything else
	_, _ = rand.NewChaCha8([32]byte{}).Read(noise)
	long := string(noise)
	sum := sha256.Sum256(noise)
	const uuid = "0f8fad5b-d9cb-469f-a165-70867728950e"
	return []string{
		"a", "A", "a ", " a", "á", "a\u0301", "a\x00", "a\x00b", "a\n", "\x00", "\xff", "\xfe", "\ufffd", "?", "",
		"7", "007", "7.0", "NULL", "%", "_", "*", "{a}", "a:b", `'); DROP TABLE t; --`, `\x61`, `\`, `"`, "a,b", "$1",
		uuid, strings.ToUpper(uuid), strings.ReplaceAll(uuid, "-", ""),
		long, long + "x", long[:5000] + "x" + long[5001:], long[:128], long[:129], long[:255], long[:256],
		string(sum[:]), idempotency.Digest(noise), short.Form(long),
	}
}

func (s subject) guard() idempotency.Guard[string] {
	return idempotency.Guard[string]{Store: s.store, Key: func(id string) string { return id }}
}

var errHandler = errors.New("the handler failed")

var storeRules = []rule{
	{"claims are not hidden", func(s subject) {
		s.ok("the store's type", wiring.CheckDecorator[idempotency.Store, idempotency.Claimer](s.store))
	}},
	{"only Remember records an id", func(s subject) {
		s.wantSeen("a", false, "the store should be empty")
		s.wantSeen("a", false, "Seen must not record")
		s.remember("a")
		s.wantSeen("a", true, "it was remembered")
		s.remember("a")
		s.wantSeen("a", true, "it was remembered twice")
	}},
	{"Forget removes one id", func(s subject) {
		s.forget("a")
		s.remember("a")
		s.remember("ab")
		s.forget("a")
		s.wantSeen("a", false, "it was forgotten")
		s.wantSeen("ab", true, "only another id was forgotten")
		s.remember("a")
		s.wantSeen("a", true, "it was remembered again")
	}},
	{"ids are any bytes, compared exactly", func(s subject) {
		for _, id := range lookalikes() {
			s.wantSeen(id, false, "only other ids were remembered")
			s.remember(id)
		}
		for _, id := range lookalikes() {
			s.wantSeen(id, true, "only other ids were forgotten")
			s.forget(id)
		}
	}},
	{"concurrent calls lose nothing", func(s subject) {
		var wg sync.WaitGroup
		for g := range 8 {
			wg.Go(func() {
				for i := range 10 {
					id := fmt.Sprint(g, "-", i)
					s.remember("shared")
					s.remember(id)
					s.wantSeen(id, true, "it was remembered")
				}
			})
		}
		wg.Wait()
	}},
	{"a failed message runs again, a finished one does not", func(s subject) {
		for _, id := range slices.DeleteFunc(lookalikes(), func(id string) bool { return id == "" }) {
			runs := 0
			h := s.guard().Wrap(func(context.Context, string) error {
				if runs++; runs == 1 {
					return errHandler
				}
				return nil
			})
			for i, want := range []error{errHandler, nil, nil} {
				if err := h(s.t.Context(), id); !errors.Is(err, want) {
					s.t.Errorf("delivery %d of %.60q returned %v, want %v", i+1, id, err, want)
				}
			}
			if runs != 2 {
				s.t.Errorf("%.60q ran %d times, want a failure and a success", id, runs)
			}
			s.wantSeen(id, true, "its handler succeeded")
		}
	}},
	{"concurrent copies run once", func(s subject) {
		var runs atomic.Int32
		h := s.guard().Wrap(func(context.Context, string) error { runs.Add(1); return nil })
		var wg sync.WaitGroup
		for range 64 {
			wg.Go(func() { s.ok("a copy", h(s.t.Context(), "a")) })
		}
		if wg.Wait(); runs.Load() != 1 {
			s.t.Errorf("64 copies ran %d times, want 1", runs.Load())
		}
	}},
	{"a batch leaves out done ids and repeats", func(s subject) {
		s.remember("b")
		var ran []string
		n, err := s.guard().WrapBatch(func(_ context.Context, ids []string) (int, error) {
			ran = append(ran, ids...)
			return len(ids), nil
		})(s.t.Context(), []string{"c", "b", "a", "a"})
		if n != 4 || err != nil || !slices.Equal(ran, []string{"c", "a"}) {
			s.t.Errorf("the batch c, b (done), a, a ran %v and returned %d, %v", ran, n, err)
		}
	}},
}
