package servers

import (
	"bytes"
	"context"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"time"
)

// A link is a client's connection to a Proxy, and the proxy's to the server.
type link struct {
	client    *net.TCPConn
	hangUp    context.CancelFunc // closes both
	dark      atomic.Bool
	abandoned atomic.Bool // by its client; a dark link outlives that

	// Guarded by the proxy's mutex.
	server    *net.TCPConn // nil until dialled
	swallowed bool         // a reply went into the black hole
}

func (l *link) reset() {
	// Both before either is closed, as one close leads to the other.
	_ = l.client.SetLinger(0)
	if l.server != nil {
		_ = l.server.SetLinger(0)
		l.server.Close()
	}
	l.client.Close()
	l.hangUp()
}

func (p *Proxy) serve(ctx context.Context, client *net.TCPConn) {
	ctx, hangUp := context.WithCancel(ctx)
	defer hangUp()
	p.closeWhenDone(ctx, client)
	l := &link{client: client, hangUp: hangUp}
	p.mu.Lock()
	p.links[l] = struct{}{}
	l.dark.Store(p.vanished)
	target := p.target
	p.mu.Unlock()
	defer func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		delete(p.links, l)
	}()
	if l.dark.Load() {
		_, _ = io.Copy(io.Discard, client)
		return
	}
	server, err := new(net.Dialer).DialContext(ctx, "tcp", target)
	if err != nil {
		return
	}
	p.closeWhenDone(ctx, server)
	p.mu.Lock()
	l.server = server.(*net.TCPConn)
	p.mu.Unlock()

	var replies sync.WaitGroup
	replies.Go(func() { p.forward(ctx, l, server, client, p.fateOfReply) })
	p.forward(ctx, l, client, server, func(*link) fate { return pass })
	l.abandoned.Store(true)
	replies.Wait()
}

func (p *Proxy) closeWhenDone(ctx context.Context, c io.Closer) {
	p.running.Go(func() {
		<-ctx.Done()
		c.Close()
	})
}

// A chunk is one read on its way. One with no data is the end of the stream.
type chunk struct {
	data []byte
	due  time.Time
}

// forward carries one direction of a link until its sender or the link ends.
func (p *Proxy) forward(ctx context.Context, l *link, from, to net.Conn, fateOf func(*link) fate) {
	timer, err := newTimer()
	if err != nil {
		l.hangUp()
		return
	}
	p.closeWhenDone(ctx, timer)
	queue := make(chan chunk, 1024) // when it is full the sender waits, as for a TCP window
	p.running.Go(func() {
		defer close(queue)
		send := func(data []byte) { queue <- chunk{data, time.Now().Add(time.Duration(p.delay.Load()))} }
		defer send(nil)
		for buffer := make([]byte, 32<<10); ; {
			n, err := from.Read(buffer)
			if err != nil {
				return
			}
			switch fateOf(l) {
			case pass:
				send(bytes.Clone(buffer[:n]))
			case drop:
				return
			}
		}
	})
	for c := range queue {
		if timer.sleepUntil(c.due) == nil && c.data != nil && !l.dark.Load() {
			// After a failure the other direction ends the link, once it has
			// delivered the receiver's last words.
			_, _ = to.Write(c.data)
		}
	}
	if l.dark.Load() {
		from.Close()
	} else {
		l.hangUp()
	}
}
