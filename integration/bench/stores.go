package main

import (
	"context"
	"errors"
	"hash/crc32"
	"sync/atomic"
	"time"

	"github.com/idempotency/idempotency"
)

// nap takes 0 to 3 ms, so that workers do not march in step. The random id
// decides, which gives every contender the same naps.
func nap(_ context.Context, m envelope) error {
	time.Sleep(time.Duration(crc32.ChecksumIEEE([]byte(m.Meta.ID))%3000) * time.Microsecond)
	return nil
}

func napAndFail(ctx context.Context, m envelope) error { return errors.Join(nap(ctx, m), errFailed) }

func napEach(ctx context.Context, ms []envelope) []error {
	errs := make([]error, len(ms))
	for i, m := range ms {
		errs[i] = nap(ctx, m)
	}
	return errs
}

// versus compares Wrap with check-then-record.
func (b backend) versus(work string, l load, h handler, a aim) contest {
	ours := l.on(func() consumer { return singly(idempotency.Wrap(b.store(), h)) })
	return contest{"µs", b.start,
		[]row{{b.name + ", " + work + l.String(), a, ours}},
		[]contender{{"check-then-record", l.on(func() consumer { return singly(b.baseline(h)) })}},
	}
}

func distanceContests() (contests []contest) {
	for _, b := range []backend{redisBackend, postgres.backend(), mariaDB.backend()} {
		lone, tens := b.versus("", load{1, 1, newIDs}, nap, aim{target: 0.9, goal: 1}), load{1, 10, newIDs}
		lone.rows = append(lone.rows, row{b.name + ", WrapEach, " + tens.String(), aim{}, tens.on(func() consumer {
			return each(guard{Store: b.store()}.WrapEach(napEach))
		})})
		contests = append(contests, lone,
			b.versus("", load{6, 1, newIDs}, nap, aim{target: 0.85, goal: 1}),
			b.versus("", load{16, 1, newIDs}, nap, aim{target: 0.85, goal: 1}),
			b.versus("", load{256, 1, newIDs}, nap, aim{target: 4, goal: 10}),
			b.versus("duplicates only, ", load{16, 1, doneIDs}, nap, aim{}),
			b.versus("failing handlers, ", load{16, 1, newIDs}, napAndFail, aim{}))
	}
	return contests
}

func loopbackContests() (contests []contest) {
	for _, b := range []backend{redisBackend, postgres.backend()} {
		batches, l := b.versus("", load{1, 1, mixedIDs}, succeed, aim{}), load{1, 100, mixedIDs}
		batches.rows = []row{{b.name + ", " + l.String(), aim{target: 10}, l.on(func() consumer {
			return whole(guard{Store: b.store()}.WrapBatch(succeedAll))
		})}}
		contests = append(contests, b.versus("", load{64, 1, mixedIDs}, succeed, aim{target: 2}), batches)
	}
	return append(contests,
		sqlite.backend().versus("", load{1, 1, mixedIDs}, succeed, aim{}),
		sqlite.backend().versus("", load{4, 1, mixedIDs}, succeed, aim{}),
		contest{unit: "claims", server: redisBackend.start, rows: []row{{"claims sent per message, failing batches with hooks", atMost(2), claimsSent}}})
}

type claimCounter struct {
	idempotency.Claimer
	sent atomic.Int64
}

func (c *claimCounter) Claim(ctx context.Context, claims []idempotency.Claim, lease time.Duration) error {
	c.sent.Add(int64(len(claims)))
	return c.Claimer.Claim(ctx, claims, lease)
}

func (c *claimCounter) Finish(ctx context.Context, claims []idempotency.Claim) error {
	c.sent.Add(int64(len(claims)))
	return c.Claimer.Finish(ctx, claims)
}

// claimsSent counts on batches that hold some copies and fail near their end.
func claimsSent() float64 {
	const size, failing = 100, 95
	store, ids := &claimCounter{Claimer: redisBackend.store()}, traffic(uuids, 10*size)
	g := guard{Store: store, Fingerprint: fingerprint, OnDuplicate: succeed, Observe: observe, MaxAttempts: 3, DeadLetter: deadLetter}
	var doomed string
	h := g.WrapBatch(func(_ context.Context, ms []envelope) (int, error) {
		for i, m := range ms {
			if m.Meta.ID == doomed {
				return i, errFailed
			}
		}
		return len(ms), nil
	})
	deliverBatches(func(ctx context.Context, ms []envelope) error {
		doomed = ms[failing].Meta.ID
		if _, err := h(ctx, ms); !errors.Is(err, errFailed) {
			return err
		}
		return nil
	}, ids, size)
	return float64(store.sent.Load()) / float64(len(ids))
}
