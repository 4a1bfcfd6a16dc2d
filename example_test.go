package idempotency_test

import (
	"cmp"
	"context"
	"crypto/sha512"
	"errors"
	"expvar"
	"fmt"
	"log/slog"
	"os"
	"testing"
	"testing/synctest"
	"time"

	"github.com/idempotency/idempotency"
)

type Envelope struct {
	Meta struct{ ID string }
	Data []byte
}

type Handler func(context.Context, Envelope) error

// App stands for a queue runtime.
type App map[string]Handler

func (a App) Handle(urn string, h Handler) { a[urn] = h }

func order(id, data string) (e Envelope) {
	e.Meta.ID, e.Data = id, []byte(data)
	return e
}

func charge(_ context.Context, e Envelope) error {
	if len(e.Data) == 0 {
		return errors.New("no amount")
	}
	fmt.Println("charged", string(e.Data))
	return nil
}

func Example() {
	app := App{}
	store := idempotency.NewInMemoryStore()
	app.Handle("urn:shop:orders:created", idempotency.Wrap(store, charge))

	for _, e := range []Envelope{order("1", "$5"), order("1", "$5"), order("2", "$7")} {
		fmt.Println(app["urn:shop:orders:created"](context.Background(), e))
	}
	// Output:
	// charged $5
	// <nil>
	// <nil>
	// charged $7
	// <nil>
}

type Order struct{ ID, Email string }

func sendReceipt(_ context.Context, o Order) error {
	fmt.Println("sent a receipt to", o.Email)
	return nil
}

func ExampleGuard() {
	guard := idempotency.Guard[Order]{
		Store: idempotency.NewInMemoryStore(),
		Key:   func(o Order) string { return idempotency.KeyOf(o.ID) },
	}
	handler := guard.Wrap(sendReceipt)

	for range 2 {
		_ = handler(context.Background(), Order{"1", "a@example.com"})
	}
	// Output: sent a receipt to a@example.com
}

func ExampleInMemoryStore_Forget() {
	ctx, store := context.Background(), idempotency.NewInMemoryStore()
	h := idempotency.Wrap(store, charge)
	_ = h(ctx, order("1", "$5"))
	_ = store.Forget(ctx, "1")
	_ = h(ctx, order("1", "$5"))
	// Output:
	// charged $5
	// charged $5
}

func ExampleInMemoryStore_Lookup() {
	ctx, store := context.Background(), idempotency.NewInMemoryStore()
	h := idempotency.Wrap(store, charge)
	_ = h(ctx, order("1", "$5"))
	_ = h(ctx, order("2", ""))
	for _, id := range []string{"1", "2"} {
		record, err := store.Lookup(ctx, id)
		fmt.Println(id, "done:", record.Done, "running:", record.Running, "failures:", record.Failures, err)
	}
	// Output:
	// charged $5
	// 1 done: true running: false failures: 0 <nil>
	// 2 done: false running: false failures: 1 <nil>
}

// The producer's key comes first, and the broker's id serves without one. The
// tags keep the two kinds of id apart.
func ExampleJoin() {
	type Message struct{ UserKey, BrokerID string }
	guard := idempotency.Guard[Message]{
		Store: idempotency.NewInMemoryStore(),
		Key: func(m Message) string {
			return cmp.Or(idempotency.Join("user", m.UserKey), idempotency.Join("broker", m.BrokerID))
		},
		RequireKey: true,
	}
	h := guard.Wrap(func(_ context.Context, m Message) error {
		fmt.Printf("ran %+v\n", m)
		return nil
	})
	for _, m := range []Message{{"7", "1"}, {"7", "2"}, {"", "7"}, {}} {
		if err := h(context.Background(), m); err != nil {
			fmt.Println(err)
		}
	}
	// Output:
	// ran {UserKey:7 BrokerID:1}
	// ran {UserKey: BrokerID:7}
	// idempotency: the message has no key
}

func deliverBodies(guard idempotency.Guard[[]byte], bodies ...string) {
	h := guard.Wrap(func(_ context.Context, body []byte) error {
		fmt.Println("ran", string(body))
		return nil
	})
	for _, body := range bodies {
		_ = h(context.Background(), []byte(body))
	}
}

func ExampleDigest() {
	guard := idempotency.Guard[[]byte]{Store: idempotency.NewInMemoryStore(), Key: idempotency.Digest}
	deliverBodies(guard, "a", "a", "b")
	// Output:
	// ran a
	// ran b
}

// A key is any bytes, so another hash needs no encoding.
func ExampleDigest_anotherHash() {
	guard := idempotency.Guard[[]byte]{Store: idempotency.NewInMemoryStore(), Key: func(body []byte) string {
		sum := sha512.Sum512(body)
		return string(sum[:])
	}}
	deliverBodies(guard, "a", "a")
	// Output: ran a
}

func ExampleMetaID() {
	guard := idempotency.Guard[[]byte]{Store: idempotency.NewInMemoryStore(), Key: idempotency.MetaID}
	deliverBodies(guard, `{"meta":{"id":"a"},"attempts":0}`, `{"meta":{"id":"a"},"attempts":1}`)
	// Output: ran {"meta":{"id":"a"},"attempts":0}
}

func ExampleGuard_duplicates() {
	h := idempotency.Guard[Envelope]{
		Store:       idempotency.NewInMemoryStore(),
		Fingerprint: func(e Envelope) string { return idempotency.Digest(e.Data) },
		OnDuplicate: func(_ context.Context, e Envelope) error {
			fmt.Println("a copy of", e.Meta.ID)
			return nil
		},
	}.Wrap(charge)
	for _, e := range []Envelope{order("1", "$5"), order("1", "$5"), order("1", "$9")} {
		if err := h(context.Background(), e); idempotency.Permanent(err) {
			fmt.Println("parked:", err)
		}
	}
	// Output:
	// charged $5
	// a copy of 1
	// parked: idempotency: the message's id was used before for other content
}

func ExampleGuard_deadLetter() {
	h := idempotency.Guard[Envelope]{
		Store:       idempotency.NewInMemoryStore(),
		MaxAttempts: 3,
		DeadLetter: func(_ context.Context, e Envelope, cause error) error {
			fmt.Println("parked", e.Meta.ID, "after:", cause)
			return nil
		},
	}.Wrap(func(context.Context, Envelope) error { return errors.New("declined") })
	for range 3 {
		fmt.Println(h(context.Background(), order("1", "$5")))
	}
	// Output:
	// declined
	// declined
	// parked 1 after: declined
	// <nil>
}

func ExampleGuard_observe() {
	logger := slog.New(slog.NewTextHandler(os.Stdout, &slog.HandlerOptions{ReplaceAttr: func(_ []string, a slog.Attr) slog.Attr {
		if a.Key == slog.TimeKey {
			return slog.Attr{}
		}
		return a
	}}))
	counts := new(expvar.Map) // expvar.NewMap("billing") also publishes it
	h := idempotency.Guard[Envelope]{
		Store: idempotency.NewInMemoryStore(),
		Observe: func(ctx context.Context, e idempotency.Event) {
			counts.Add(e.Outcome.String(), 1)
			logger.InfoContext(ctx, "delivery", "key", e.Key, "outcome", e.Outcome, "error", e.Err)
		},
	}.Wrap(charge)
	for range 2 {
		_ = h(context.Background(), order("1", "$5"))
	}
	fmt.Println(counts)
	// Output:
	// charged $5
	// level=INFO msg=delivery key=1 outcome=ran error=<nil>
	// level=INFO msg=delivery key=1 outcome=skipped error=<nil>
	// {"ran": 1, "skipped": 1}
}

func ExampleGuard_WrapBatch() {
	guard := idempotency.Guard[Envelope]{Store: idempotency.NewInMemoryStore()}
	h := guard.WrapBatch(func(ctx context.Context, batch []Envelope) (int, error) {
		for i, e := range batch {
			if err := charge(ctx, e); err != nil {
				return i, err
			}
		}
		return len(batch), nil
	})
	fmt.Println(h(context.Background(), []Envelope{order("1", "$5"), order("1", "$5"), order("2", ""), order("3", "$7")}))
	// Output:
	// charged $5
	// 2 no amount
}

// The broker acknowledges each message whose result is nil.
func ExampleGuard_WrapEach() {
	guard := idempotency.Guard[Envelope]{Store: idempotency.NewInMemoryStore()}
	h := guard.WrapEach(func(ctx context.Context, batch []Envelope) []error {
		results := make([]error, len(batch))
		for i, e := range batch {
			results[i] = charge(ctx, e)
		}
		return results
	})
	fmt.Println(h(context.Background(), []Envelope{order("1", "$5"), order("1", "$5"), order("2", ""), order("3", "$7")}))
	// Output:
	// charged $5
	// charged $7
	// [<nil> <nil> no amount <nil>]
}

// An id that nobody set is no key, so such messages are not taken for copies.
func ExampleKeyOf() {
	type Payment struct{ Number int64 }
	guard := idempotency.Guard[Payment]{
		Store: idempotency.NewInMemoryStore(),
		Key:   func(p Payment) string { return idempotency.KeyOf(p.Number) },
	}
	h := guard.Wrap(func(_ context.Context, p Payment) error {
		fmt.Println("ran", p.Number)
		return nil
	})
	for _, p := range []Payment{{7}, {7}, {}, {}} {
		_ = h(context.Background(), p)
	}
	// Output:
	// ran 7
	// ran 0
	// ran 0
}

// An outage downstream uses up no attempts, and a hopeless message needs only one.
func ExampleGuard_transientAndPoison() {
	h := idempotency.Guard[Envelope]{
		Store:       idempotency.NewInMemoryStore(),
		MaxAttempts: 2,
		DeadLetter: func(_ context.Context, e Envelope, _ error) error {
			fmt.Println("parked", e.Meta.ID)
			return nil
		},
	}.Wrap(func(_ context.Context, e Envelope) error {
		if len(e.Data) == 0 {
			return fmt.Errorf("no amount: %w", idempotency.ErrPoison)
		}
		return fmt.Errorf("the bank is closed: %w", idempotency.ErrTransient)
	})
	for _, e := range []Envelope{order("1", "$5"), order("1", "$5"), order("1", "$5"), order("2", "")} {
		fmt.Println(h(context.Background(), e))
	}
	// Output:
	// the bank is closed: idempotency: a transient failure
	// the bank is closed: idempotency: a transient failure
	// the bank is closed: idempotency: a transient failure
	// parked 2
	// <nil>
}

func TestChargesOnceADay(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		runs := 0
		h := idempotency.Wrap(idempotency.NewInMemoryStore(), func(context.Context, Envelope) error {
			runs++
			return nil
		})
		deliver := func(wantRuns int) {
			if err := h(t.Context(), order("1", "$5")); err != nil || runs != wantRuns {
				t.Fatalf("%d runs and error %v, want %d runs", runs, err, wantRuns)
			}
		}
		deliver(1)
		time.Sleep(23 * time.Hour) // takes no real time
		deliver(1)
		time.Sleep(3 * time.Hour) // past the TTL and its 5%
		deliver(2)
	})
}
