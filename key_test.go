package idempotency_test

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/idempotency/idempotency"
)

// Keys are stored, so a later release must make the same ones.
func TestKeysAreStable(t *testing.T) {
	wantEqual(t, "Join", idempotency.Join("order", "a:b"), "5:order,3:a:b")
	wantEqual(t, "Digest", idempotency.Digest([]byte("abc")), "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad")
	wantEqual(t, "Join of nothing", idempotency.Join(), "")
	wantEqual(t, "Digest of nothing", idempotency.Digest(nil), "")
}

func FuzzJoin(f *testing.F) {
	for _, seed := range [][2]string{{"a:b|c", "a|b:c"}, {"a,1:b", "a|b"}, {"1:a", "a"}, {"a|", "a"}, {"ab|c", "a|bc"}, {"a|b", "a|b"}} {
		f.Add(seed[0], seed[1])
	}
	f.Fuzz(func(t *testing.T, a, b string) {
		partsA, partsB := strings.Split(a, "|"), strings.Split(b, "|")
		keyA, keyB := idempotency.Join(partsA...), idempotency.Join(partsB...)
		wantEqual(t, "the key is empty", keyA == "", slices.Contains(partsA, ""))
		if keyA != "" {
			wantEqual(t, "the keys are equal", keyA == keyB, a == b)
		}
	})
}

func TestSimilarBodiesAllRun(t *testing.T) {
	runs := 0
	h := idempotency.Guard[[]byte]{Store: idempotency.NewInMemoryStore(), Key: idempotency.Digest}.
		Wrap(func(context.Context, []byte) error { runs++; return nil })
	for i := range 20_000 {
		wantIs(t, h(t.Context(), fmt.Appendf(nil, `{"order_id":%d}`, i%10_000+1)), nil)
	}
	wantEqual(t, "runs", runs, 10_000)
}

var metaIDs = map[string]string{
	`{"job":"x","data":{"meta":{"id":"inner"}},"meta":{"id":"a","queue":"q"}}`: "a",
	` { "meta" : { "id" : "a b" } } `:                                          "a b",
	`{"meta":{"id":"A\u00e9\n\ud83d\ude00"}}`:                                  "Aé\n😀",
	`{"meta":{"id":12345678901234567890123}}`:                                  "12345678901234567890123",
	`{"meta":{"id":-1.50e3}}`:                                                  "-1.50e3",
	`{"meta":{"id":"\uFFFD and � and \\ud800"}}`:                               `� and � and \ud800`,
	`{"meta":{"id":"a","ID":"b","Id":"c"},"Meta":{"id":"d"}}`:                  "a",

	`{"meta":{"id":"\ud800"}}`:        "",
	`{"meta":{"id":"\ufffd\udc00"}}`:  "",
	`{"meta":{"id":"\\ufffd\uD801"}}`: "",
	"{\"meta\":{\"id\":\"a\xff\"}}":   "",
	`{"meta":{"id":null}}`:            "",
	`{"meta":{"id":true}}`:            "",
	`{"meta":{"id":["a"]}}`:           "",
	`{"meta":{"id":{"id":"a"}}}`:      "",
	`{"meta":{"id":""}}`:              "",
	`{"meta":{"ID":"a"}}`:             "a",
	`{"meta":"a"}`:                    "",
	`{"meta":{"id":"a"}`:              "",
	`{"meta":{"id":"a"}} x`:           "",
	`[]`:                              "",
	``:                                "",
}

func TestMetaID(t *testing.T) {
	for body, want := range metaIDs {
		wantEqual(t, body, idempotency.MetaID([]byte(body)), want)
	}
}

func FuzzMetaID(f *testing.F) {
	for body := range metaIDs {
		f.Add([]byte(body))
	}
	f.Fuzz(func(t *testing.T, body []byte) {
		if id := idempotency.MetaID(body); id != "" && (!json.Valid(body) || !utf8.ValidString(id)) {
			t.Errorf("found the id %q", id)
		}
		if id := string(body); utf8.ValidString(id) {
			encoded, err := json.Marshal(map[string]map[string]string{"meta": {"id": id}})
			wantIs(t, err, nil)
			wantEqual(t, "an encoded id", idempotency.MetaID(encoded), id)
		}
	})
}
