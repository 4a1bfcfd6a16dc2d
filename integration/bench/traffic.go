package main

import (
	"context"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"math/rand/v2"
	"runtime"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/idempotency/idempotency"
)

type envelope struct {
	Job      string
	TraceID  string
	Data     json.RawMessage
	Meta     struct{ ID, Queue string }
	Attempts int
}

type (
	guard   = idempotency.Guard[envelope]
	handler = func(context.Context, envelope) error

	// A consumer takes what one poll of the broker returned.
	consumer = func(context.Context, []envelope) error
)

var errFailed = errors.New("failed on purpose")

func singly(h handler) consumer {
	return func(ctx context.Context, ms []envelope) error { return h(ctx, ms[0]) }
}

func whole(h func(context.Context, []envelope) (int, error)) consumer {
	return func(ctx context.Context, ms []envelope) error {
		_, err := h(ctx, ms)
		return err
	}
}

func succeed(context.Context, envelope) error { return nil }

func succeedAll(_ context.Context, ms []envelope) (int, error) { return len(ms), nil }

func each(h func(context.Context, []envelope) []error) consumer {
	return func(ctx context.Context, ms []envelope) error { return errors.Join(h(ctx, ms)...) }
}

func succeedEach(context.Context, []envelope) []error { return nil }

// An idKind makes the nth id.
type idKind func(r *rand.ChaCha8, n int) string

func randomHex(r *rand.ChaCha8, bytes int) string {
	b := make([]byte, bytes)
	must(r.Read(b))
	return hex.EncodeToString(b)
}

func uuids(r *rand.ChaCha8, _ int) string {
	h := randomHex(r, 16)
	return h[:8] + "-" + h[8:12] + "-4" + h[13:16] + "-a" + h[17:20] + "-" + h[20:]
}

func digests(r *rand.ChaCha8, _ int) string { return randomHex(r, 32) }

func offsets(_ *rand.ChaCha8, n int) string {
	return fmt.Sprintf("orders.created/%d/%d", n%12, 48_000_000+n/12)
}

// names are like a user's own keys, of 24 to 74 bytes.
func names(r *rand.ChaCha8, n int) string {
	return idempotency.Join("refund", randomHex(r, 2+n%23), fmt.Sprint("order-", n))
}

func ulids(r *rand.ChaCha8, n int) string {
	const digits = "0123456789ABCDEFGHJKMNPQRSTVWXYZ"
	var id [26]byte
	for i := range id {
		if i < 10 {
			id[i] = digits[(1_800_000_000_000+uint64(n)/100)>>(45-5*i)&31]
		} else {
			id[i] = digits[r.Uint64()&31]
		}
	}
	return string(id[:])
}

func distinct(kind idKind, n int) []string {
	r, ids := rand.NewChaCha8([32]byte{}), make([]string, n)
	for i := range ids {
		ids[i] = kind(r, i)
	}
	return ids
}

// traffic returns the ids of n messages, a tenth of them copies of an earlier one.
func traffic(kind idKind, n int) []string {
	r, ids := rand.New(rand.NewPCG(1, 2)), distinct(kind, n)
	for i := 9; i < n; i += 10 {
		ids[i] = ids[r.IntN(i)]
	}
	return received(ids)
}

// received gives each id a string of its own, as it would have off the wire.
func received(ids []string) []string {
	for i := range ids {
		ids[i] = strings.Clone(ids[i])
	}
	return ids
}

// deliver shares messages among goroutines, and returns the nanoseconds for each.
func deliver(h handler, ids []string, goroutines int) float64 {
	return timed(len(ids), goroutines, func(ctx context.Context, from, to int) {
		var m envelope
		for _, m.Meta.ID = range ids[from:to] {
			check(h(ctx, m))
		}
	})
}

func deliverBatches(consume consumer, ids []string, size int) float64 {
	ms := make([]envelope, size)
	return timed(len(ids), 1, func(ctx context.Context, _, _ int) {
		for batch := range slices.Chunk(ids, size) {
			for i, id := range batch {
				ms[i].Meta.ID = id
			}
			check(consume(ctx, ms[:len(batch)]))
		}
	})
}

// timed gives work a context that can be cancelled, as a consumer's is.
func timed(n, goroutines int, work func(ctx context.Context, from, to int)) float64 {
	var wg sync.WaitGroup
	start := time.Now()
	for g := range goroutines {
		wg.Go(func() {
			ctx, cancel := context.WithCancel(context.Background())
			defer cancel()
			work(ctx, g*n/goroutines, (g+1)*n/goroutines)
		})
	}
	wg.Wait()
	return float64(time.Since(start)) / float64(n)
}

// warm discards a first measurement, which pays for the process's fresh pages,
// and returns the median of those that fit in a third of a second.
func warm(measure func() float64) float64 {
	measure()
	runtime.GC()
	var figures []float64
	for start := time.Now(); time.Since(start) < time.Second/3; {
		figures = append(figures, measure())
	}
	return median(figures)
}

func heapBytes() float64 {
	runtime.GC()
	runtime.GC()
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return float64(stats.HeapAlloc)
}
