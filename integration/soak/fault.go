package main

import (
	"context"
	"math/rand/v2"
	"time"

	"github.com/idempotency/idempotency/integration/internal/servers"
)

// A fault strikes either some workers' networks or the server.
type fault struct {
	name     string
	from, to func(*servers.Proxy) // to may be nil
	stop     func(*servers.Server) error
}

func (s *site) possibleFaults() []fault {
	delay := func(d time.Duration) func(*servers.Proxy) { return func(p *servers.Proxy) { p.Delay(d) } }
	return []fault{
		{name: "distant", from: delay(s.lease / 500), to: delay(0)},
		{name: "slow", from: delay(s.lease / 8), to: delay(0)},
		{name: "dark", from: (*servers.Proxy).Darken},
		{name: "reset", from: (*servers.Proxy).Reset},
		{name: "lossy", from: func(p *servers.Proxy) { p.DropRandomly(0.05, s.seed) }, to: func(p *servers.Proxy) { p.DropRandomly(0, 0) }},
		{name: "mute", from: func(p *servers.Proxy) { p.BlackHole(true) }, to: func(p *servers.Proxy) { p.BlackHole(false) }},
		// A host that comes back resets the connections that it no longer knows.
		{name: "unreachable", from: func(p *servers.Proxy) { p.Vanish(true) }, to: func(p *servers.Proxy) { p.Vanish(false); p.Reset() }},
		{name: "crash", stop: (*servers.Server).Kill},
	}
}

// disturb causes one fault after another, each for up to two leases, with pauses between.
func (s *site) disturb(ctx context.Context, random *rand.Rand, until time.Time) error {
	faults := s.possibleFaults()
	upTo := func(d time.Duration) time.Duration {
		return min(time.Duration(random.Int64N(int64(d))), time.Until(until))
	}
	for sleep(ctx, upTo(s.lease)) && time.Now().Before(until) {
		f, struck := faults[random.IntN(len(faults))], s.proxies
		if random.IntN(2) == 0 {
			struck = struck[random.IntN(workers):][:1]
		}
		strike := func(change func(*servers.Proxy)) {
			for _, p := range struck {
				if change != nil {
					change(p)
				}
			}
		}
		s.faults[f.name]++
		if strike(f.from); f.stop != nil {
			if err := f.stop(s.server); err != nil {
				return err
			}
		}
		sleep(ctx, upTo(2*s.lease))
		if strike(f.to); f.stop != nil {
			if err := s.server.Start(); err != nil {
				return err
			}
		}
	}
	return ctx.Err()
}
