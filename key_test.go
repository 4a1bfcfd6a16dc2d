package idempotency_test

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"
	"unicode/utf8"
	"unsafe"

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
		wantEqual(t, "the key is empty", keyA == "", slices.Contains(partsA, "") || idempotency.KeyOf(partsA[len(partsA)-1]) == "")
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

	"\ufeff" + `{"meta":{"id":"a"}}` + "\r\n":        "a",
	`{"meta":{"ID":"a"}}`:                            "a",
	`{"Meta":{"Id":7}}`:                              "7",
	`{"META":{"id":"a"}}`:                            "a",
	`{"m\u0065ta":{"\u0069d":"a"}}`:                  "a",
	`{"Meta":{"id":"d"},"meta":{"Id":"c","id":"a"}}`: "a",
	`{"Meta":{"id":"a","ID":"b"}}`:                   "a",
	`{"META":7,"meta":{"id":"a"}}`:                   "a",
	`{"meta":{"id":0}}`:                              "0",

	`{"meta":{"id":null,"ID":"b"}}`:   "",
	`{"meta":{"id":"\ud800"}}`:        "",
	`{"meta":{"id":"\ufffd\udc00"}}`:  "",
	`{"meta":{"id":"\\ufffd\uD801"}}`: "",
	"{\"meta\":{\"id\":\"a\xff\"}}":   "",
	`{"meta":{"id":null}}`:            "",
	`{"meta":{"id":true}}`:            "",
	`{"meta":{"id":["a"]}}`:           "",
	`{"meta":{"id":{"id":"a"}}}`:      "",
	`{"meta":{"id":""}}`:              "",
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
		if id := idempotency.MetaID(body); id != "" && (!json.Valid(bytes.TrimPrefix(body, []byte("\ufeff"))) || !utf8.ValidString(id)) {
			t.Errorf("found the id %q", id)
		}
		if id := string(body); utf8.ValidString(id) {
			encoded, err := json.Marshal(map[string]map[string]string{"meta": {"id": id}})
			wantIs(t, err, nil)
			wantEqual(t, "an encoded id", idempotency.MetaID(encoded), id)
		}
	})
}

const nilUUID = "00000000-0000-0000-0000-000000000000"

// The types that programs keep ids in.
type (
	guid        [16]byte
	orderNumber int64
	secret      string
	ticket      struct{ shard, serial int }
)

func (g guid) String() string {
	return fmt.Sprintf("%x-%x-%x-%x-%x", g[:4], g[4:6], g[6:8], g[8:10], g[10:])
}

func (orderNumber) String() string { return "an order" }
func (secret) String() string      { return "[redacted]" }
func (t *ticket) String() string   { return fmt.Sprint(t.shard, "/", t.serial) }

// wantKey checks KeyOf, and the default key of a plain and of a generated message.
func wantKey[T comparable](t *testing.T, id T, want string) {
	t.Helper()
	type header struct {
		_  [3]byte
		Id T //nolint:revive // as protoc spells it
	}
	type generated struct {
		_    int32
		Meta *header
	}
	what := fmt.Sprintf("a %T", id)
	wantEqual(t, "KeyOf "+what, idempotency.KeyOf(id), want)
	wantEqual(t, "Meta.ID of "+what, keyOf(t, struct{ Meta struct{ ID T } }{struct{ ID T }{id}}), want)
	wantEqual(t, "Meta.Id of "+what, keyOf(t, &generated{Meta: &header{Id: id}}), want)
	wantEqual(t, "a message without Meta", keyOf(t, &generated{}), "")
}

func TestIDsOfEveryType(t *testing.T) {
	const text = "01000000-0000-0000-0000-000000000000"
	number := orderNumber(7)
	wantKey(t, "a", "a")
	wantKey(t, "0", "0")
	wantKey(t, int8(-7), "-7")
	wantKey(t, int64(-1<<63), "-9223372036854775808")
	wantKey(t, uint64(1<<64-1), "18446744073709551615")
	wantKey(t, number, "7")
	wantKey(t, &number, "7")
	wantKey(t, secret("a"), "a")
	wantKey(t, guid{1}, text)
	wantKey(t, &guid{1}, text)
	wantKey(t, ticket{0, 7}, "0/7")
	wantKey(t, &ticket{0, 7}, "0/7")
	wantKey[fmt.Stringer](t, guid{1}, text)
	wantKey[fmt.Stringer](t, number, "7")
}

func TestZeroIDsAreNoKey(t *testing.T) {
	wantKey(t, "", "")
	wantKey(t, nilUUID, "")
	wantKey(t, 0, "")
	wantKey(t, uint32(0), "")
	wantKey(t, orderNumber(0), "")
	wantKey(t, guid{}, "")
	wantKey(t, &guid{}, "")
	wantKey(t, (*guid)(nil), "")
	wantKey(t, ticket{}, "")
	wantKey(t, (*ticket)(nil), "")
	wantKey[fmt.Stringer](t, nil, "")
	wantKey[fmt.Stringer](t, (*ticket)(nil), "")
}

func TestIDsOfOtherTypesPanicWithTheFix(t *testing.T) {
	const types = "a string, an integer or a fmt.Stringer"
	wantText(t, panicOf(func() { idempotency.KeyOf(0.0) }), "float64", types)
	wantText(t, panicOf(func() { idempotency.KeyOf([16]byte{1}) }), "[16]uint8", types)
	wantText(t, panicOf(func() { idempotency.KeyOf(new(string)) }), "*string", types)
	wantText(t, panicOf(func() { idempotency.KeyOf[any](true) }), "bool", types)
	wantText(t, panicOf(func() { keyOf(t, struct{ Meta struct{ ID []byte } }{}) }), "[]uint8", types, "Guard.Key")
}

var unsetIDs = []string{
	nilUUID, "{" + nilUUID + "}", "(" + nilUUID + ")", "urn:uuid:" + nilUUID, strings.ReplaceAll(nilUUID, "-", ""),
	string(make([]byte, 16)), "AAAAAAAAAAAAAAAAAAAAAA", "AAAAAAAAAAAAAAAAAAAAAA==",
	"00000000000000000000000000", "000000000000000000000000000", "000000000000000000000000", // ULID, KSUID, ObjectID
}

func TestMessagesWithAnUnsetIDAllRun(t *testing.T) {
	eachWrapper(t, eachStore, func(t *testing.T, store idempotency.Store, wrap wrapping) {
		for _, key := range []func(envelope) string{
			nil,
			func(m envelope) string { return m.Meta.ID },
			func(m envelope) string { return idempotency.Join("tenant", m.Meta.ID) },
		} {
			var s script
			h, strict := wrap.around(guard{Store: store, Key: key}, s.handle), wrap.around(guard{Store: store, Key: key, RequireKey: true}, s.handle)
			for _, id := range unsetIDs {
				wantResults(t, h, id, nil, nil)
				wantResults(t, strict, id, idempotency.ErrNoKey)
			}
			wantEqual(t, "runs", s.runs, 2*len(unsetIDs))
		}
	})
}

func TestUnsetIDsInOneBatchAreNotCopies(t *testing.T) {
	eachStore(t, func(t *testing.T, store idempotency.Store) {
		var s script
		g, c := guard{Store: store}, literals(s.handle)
		wantBatch(t, g.WrapBatch(c.batch), nilUUID+" "+nilUUID, 2, nil)
		wantEach(t, g.WrapEach(c.each), nilUUID+" "+nilUUID, nil, nil)
		wantEqual(t, "runs", s.runs, 4)
	})
}

func TestIDsThatOnlyLookUnsetAreKeys(t *testing.T) {
	for _, id := range []string{"0", "0000000000000000", nilUUID[:35] + "1", "1" + nilUUID[1:], "order-" + nilUUID} {
		wantKey(t, id, id)
	}
	wantEqual(t, "a nil scope", idempotency.Join(nilUUID, "a"), "36:"+nilUUID+",1:a")
	wantEqual(t, "partition and offset", idempotency.Join("0", "0"), "1:0,1:0")
}

// Some clients make strings over a buffer that they use again for the next message.
func TestIDIsRecordedAsItArrived(t *testing.T) {
	for name, hooks := range map[string]bool{"defaults": false, "hooks": true} {
		t.Run(name, func(t *testing.T) {
			eachWrapper(t, eachStore, func(t *testing.T, store idempotency.Store, wrap wrapping) {
				var j journal
				g := guard{Store: store, Wait: -1}
				if _, plain := store.(*plainStore); hooks && !plain {
					g.Fingerprint = func(m envelope) string { return m.Meta.ID }
				}
				if hooks {
					g.Observe = j.observe
				}
				var buffer []byte
				h := wrap.around(g, func(context.Context, envelope) error {
					copy(buffer, "ffffffff")
					return nil
				})
				for _, id := range []string{"order-17", "0f8fad5b-d9cb-469f-a165-70867728950e", strings.Repeat("long", 1000)} {
					buffer = []byte(id)
					wantResults(t, h, unsafe.String(&buffer[0], len(buffer)), nil)
					wantEqual(t, "the id is seen", seen(t, store, id), true)
					wantEqual(t, "the next one is seen", seen(t, store, string(buffer)), false)
					wantEqual(t, "the event has the id", j.last.Key == id, hooks)
					wantResults(t, h, id, nil) // with the same fingerprint, and no claim left
				}
			})
		})
	}
}
