package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"runtime"
	"runtime/pprof"
	"strings"
)

// audit reports on a site that has run, and returns the guarantees that it broke.
func (s *site) audit(ctx context.Context, out io.Writer) (err error) {
	fmt.Fprintf(out, "%s: %d records left, of %d allowed; faults: %s\n", s.name, s.records, s.needed, strings.Trim(fmt.Sprint(s.faults), "map[]"))
	if s.records > s.needed {
		err = fmt.Errorf("%s holds more records than its retention needs", s.name)
	}
	for i, w := range s.consumers {
		q := s.queues[i]
		if w.method == wrapTx {
			if err := s.numbers(ctx, "SELECT n FROM orders", q.ran); err != nil {
				return err
			}
		}
		lost, twice := 0, 0
		for _, o := range q.orders {
			if o.runs == 0 {
				lost++
			} else if o.runs > 1 {
				twice++
			}
		}
		fmt.Fprintf(out, "  %s (%s): %d orders, %d deliveries, %d failed by a fault, %d unacknowledged, %d lost, %d twice\n",
			w.method, w.driver, len(q.orders), q.deliveries, q.refusals, q.unacked, lost, twice)
		if lost > 0 || q.unacked > 0 || twice > 0 && w.method == wrapTx {
			err = errors.Join(err, fmt.Errorf("%s on %s broke its guarantee", w.method, s.name))
		}
	}
	return err
}

type resources struct {
	goroutines           []string // stacks
	connections, heapKiB int
}

// measure leaves out the goroutines of the servers and proxies.
func measure(sites []*site) (r resources) {
	var stacks strings.Builder
	_ = pprof.Lookup("goroutine").WriteTo(&stacks, 2)
	for stack := range strings.SplitSeq(stacks.String(), "\n\n") {
		if !strings.Contains(stack, "/internal/servers.") {
			r.goroutines = append(r.goroutines, strings.Clone(stack))
		}
	}
	for _, s := range sites {
		for _, p := range s.proxies {
			r.connections += p.Conns()
		}
	}
	var memory runtime.MemStats
	runtime.GC()
	runtime.GC() // empties the sync.Pools
	runtime.ReadMemStats(&memory)
	r.heapKiB = int(memory.HeapAlloc >> 10)
	return r
}

// The clients and the runtime take about half of this, once, however long the run.
const heapAllowanceKiB = 2048

func auditResources(ctx context.Context, sites []*site, before resources, out io.Writer) error {
	for _, s := range sites {
		for _, c := range s.clients {
			// Closing would hide a connection that was never given back.
			if !eventually(ctx, func() bool { return c.inUse() == 0 }) {
				return fmt.Errorf("a client of %s has %d connections in use", s.name, c.inUse())
			}
			_ = c.Close()
		}
	}
	var after resources
	settled := eventually(ctx, func() bool {
		after = measure(sites)
		return len(after.goroutines) <= len(before.goroutines) && after.connections <= before.connections
	})
	for _, s := range sites {
		for _, p := range s.proxies {
			_ = p.Close() // frees the buffers of dark connections
		}
	}
	after.heapKiB = measure(sites).heapKiB
	fmt.Fprintf(out, "before and after: goroutines %d, %d; connections %d, %d; heap %d KiB, %d KiB\n", len(before.goroutines), len(after.goroutines),
		before.connections, after.connections, before.heapKiB, after.heapKiB)
	if !settled {
		return fmt.Errorf("goroutines or connections are left:\n%s", strings.Join(after.goroutines, "\n\n"))
	} else if after.heapKiB > before.heapKiB+heapAllowanceKiB {
		return errors.New("the heap has grown")
	}
	return nil
}
