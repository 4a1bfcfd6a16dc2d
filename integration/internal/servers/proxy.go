package servers

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net"
	"sync"
	"sync/atomic"
	"time"
)

// A Proxy forwards loopback connections to a server, and on command behaves as
// a distant or faulty network does. It knows no protocol: a reply is one read
// from the server, handshakes included, so connect before ordering a fault. A
// connection is open once the proxy has accepted it, which can be just after
// its dial returns. It is safe for concurrent use.
type Proxy struct {
	Addr string // host:port

	listener net.Listener
	cancel   context.CancelFunc
	running  sync.WaitGroup
	delay    atomic.Int64 // a time.Duration

	mu        sync.Mutex
	target    string
	links     map[*link]struct{}
	vanished  bool
	passNext  int // before dropNext applies
	dropNext  int
	chance    float64
	random    *rand.Rand
	blackHole bool
	dropped   int
}

// NewProxy starts a proxy to target, a host:port.
func NewProxy(target string) (*Proxy, error) {
	listener, err := net.Listen("tcp", loopback+":0")
	if err != nil {
		return nil, fmt.Errorf("servers: %w", err)
	}
	ctx, cancel := context.WithCancel(context.Background())
	p := &Proxy{Addr: listener.Addr().String(), listener: listener, cancel: cancel, target: target, links: map[*link]struct{}{}}
	p.running.Go(func() {
		for {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			p.running.Go(func() { p.serve(ctx, client.(*net.TCPConn)) })
		}
	})
	return p, nil
}

// Delay makes what is sent from now on, a close included, arrive d later in
// each direction, and in order. Connecting is not delayed.
func (p *Proxy) Delay(d time.Duration) { p.delay.Store(int64(d)) }

// Darken is a firewall that forgets the open connections: they pass nothing
// more either way, and neither end learns of the other's close. New ones work.
// The kernel still acknowledges, so TCP keep-alives notice nothing.
func (p *Proxy) Darken() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for l := range p.links {
		l.dark.Store(true)
	}
}

// Vanish darkens the open connections and, while on, new ones too: a dial
// succeeds, and the server never hears of it. They stay dark when it is off.
func (p *Proxy) Vanish(on bool) {
	p.mu.Lock()
	p.vanished = on
	p.mu.Unlock()
	if on {
		p.Darken()
	}
}

// Reset sends RST to both ends of every open connection, dark ones included.
func (p *Proxy) Reset() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for l := range p.links {
		l.reset()
	}
}

// Retarget sends new connections to target, a host:port. Open ones stay.
func (p *Proxy) Retarget(target string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.target = target
}

// DropReplies drops the next n replies, closing the connection of each.
func (p *Proxy) DropReplies(n int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.passNext, p.dropNext = 0, n
}

// DropReplyAfter lets n replies pass and drops the next, closing its connection.
func (p *Proxy) DropReplyAfter(n int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.passNext, p.dropNext = n, 1
}

// DropRandomly drops each reply with the given chance, closing its connection.
// A chance of 0 ends that.
func (p *Proxy) DropRandomly(chance float64, seed uint64) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.chance, p.random = chance, rand.New(rand.NewPCG(seed, 0))
}

// BlackHole swallows replies while on, and leaves connections open. Turning it
// off closes those that lost a reply: their clients would take the next one
// for the answer to an earlier request, which TCP never lets happen.
func (p *Proxy) BlackHole(on bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.blackHole = on
	for l := range p.links {
		if l.swallowed && !on && !l.dark.Load() {
			l.client.Close()
		}
	}
}

// Conns returns the number of open client connections.
func (p *Proxy) Conns() (n int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for l := range p.links {
		if !l.abandoned.Load() {
			n++
		}
	}
	return n
}

// Dropped returns the number of replies dropped or swallowed so far.
func (p *Proxy) Dropped() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.dropped
}

// Close closes every connection and waits for the proxy's goroutines.
func (p *Proxy) Close() error {
	p.cancel()
	p.listener.Close()
	p.running.Wait()
	return nil
}

// A fate is what becomes of one read.
type fate int

const (
	pass    fate = iota
	swallow      // it is lost, and the connection stays
	drop         // it is lost with the connection
)

func (p *Proxy) fateOfReply(l *link) fate {
	p.mu.Lock()
	defer p.mu.Unlock()
	switch {
	case l.dark.Load():
		return swallow
	case p.blackHole:
		p.dropped++
		l.swallowed = true
		return swallow
	case p.passNext > 0:
		p.passNext--
	case p.dropNext > 0, p.chance > 0 && p.random.Float64() < p.chance:
		p.dropped++
		p.dropNext = max(0, p.dropNext-1)
		return drop
	}
	return pass
}
