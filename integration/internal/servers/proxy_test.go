package servers

import (
	"slices"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
)

func TestProxyLosesRepliesButNotRequests(t *testing.T) {
	p := ProxyFor(t, For(t, Redis).Addr)
	client := redis.NewClient(&redis.Options{Addr: p.Addr, MaxRetries: -1, PoolSize: 1, ReadTimeout: -1})
	defer client.Close()
	incr := func() error { return client.Incr(t.Context(), "n").Err() }

	must(t, incr())
	p.DropReplies(1)
	if incr() == nil || p.Dropped() != 1 {
		t.Fatalf("reply not lost; %d dropped", p.Dropped())
	}
	must(t, incr())

	p.BlackHole(true)
	result := make(chan error, 1)
	go func() { result <- incr() }()
	for deadline := time.Now().Add(patience); p.Dropped() < 2 && time.Now().Before(deadline); {
		time.Sleep(time.Millisecond)
	}
	if p.Conns() != 1 || len(result) != 0 {
		t.Fatalf("black hole: %d connections, %d results; want 1 and 0", p.Conns(), len(result))
	}
	p.BlackHole(false)
	if <-result == nil {
		t.Fatal("a swallowed reply arrived")
	}
	if n, err := client.Get(t.Context(), "n").Int(); n != 4 {
		t.Fatalf("%d requests arrived, want 4; error %v", n, err)
	}
}

func TestProxyRepeatsDropsForASeed(t *testing.T) {
	p := ProxyFor(t, For(t, Redis).Addr)
	proxied := Server{Addr: p.Addr}
	losses := func() (lost []bool) {
		p.DropRandomly(0.5, 1)
		for range 32 {
			lost = append(lost, proxied.expect("PING\r\n", "+PONG") != nil)
		}
		return lost
	}
	if a, b := losses(), losses(); !slices.Equal(a, b) || !slices.Contains(a, true) || !slices.Contains(a, false) {
		t.Fatalf("losses %v, then %v", a, b)
	}
}
