package servers

import (
	"context"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"sync"
)

// A Proxy forwards loopback connections to one address and loses replies on
// command. Requests always get through. It knows no protocol: a reply is one
// read from the server, handshakes included, so connect before ordering a
// fault. It is safe for concurrent use.
type Proxy struct {
	Addr string // host:port

	listener net.Listener
	cancel   context.CancelFunc
	running  sync.WaitGroup

	mu        sync.Mutex
	clients   map[net.Conn]bool // true once a reply to it was swallowed
	passNext  int               // before dropNext applies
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
	p := &Proxy{Addr: listener.Addr().String(), listener: listener, cancel: cancel, clients: map[net.Conn]bool{}}
	p.running.Go(func() {
		for {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			p.running.Go(func() { p.serve(ctx, client, target) })
		}
	})
	return p, nil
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
	for client, swallowed := range p.clients {
		if swallowed && !on {
			client.Close()
		}
	}
}

// Conns returns the number of open client connections.
func (p *Proxy) Conns() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return len(p.clients)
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

func (p *Proxy) serve(ctx context.Context, client net.Conn, target string) {
	p.mu.Lock()
	p.clients[client] = false
	p.mu.Unlock()
	defer func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		delete(p.clients, client)
		client.Close()
	}()
	server, err := new(net.Dialer).DialContext(ctx, "tcp", target)
	if err != nil {
		return
	}
	ctx, hangUp := context.WithCancel(ctx)
	defer hangUp()
	p.running.Go(func() {
		<-ctx.Done()
		client.Close()
		server.Close()
	})
	p.running.Go(func() {
		_, _ = io.Copy(server, client)
		hangUp()
	})
	_, _ = io.Copy(replies{p, client}, server)
}

// replies writes to a client whatever the proxy does not lose.
type replies struct {
	*Proxy
	client net.Conn
}

func (r replies) Write(reply []byte) (int, error) {
	r.mu.Lock()
	switch {
	case r.blackHole:
		defer r.mu.Unlock()
		r.dropped++
		r.clients[r.client] = true
		return len(reply), nil
	case r.passNext > 0:
		r.passNext--
	case r.dropNext > 0, r.chance > 0 && r.random.Float64() < r.chance:
		defer r.mu.Unlock()
		r.dropped++
		r.dropNext = max(0, r.dropNext-1)
		return 0, net.ErrClosed
	}
	r.mu.Unlock() // a slow client must not hold up the others
	return r.client.Write(reply)
}
