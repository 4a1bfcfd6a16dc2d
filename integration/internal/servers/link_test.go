package servers

import (
	"errors"
	"io"
	"net"
	"os"
	"syscall"
	"testing"
	"time"
)

func listen(t *testing.T) *net.TCPListener {
	l, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.ParseIP(loopback)})
	must(t, err)
	t.Cleanup(func() { l.Close() })
	must(t, l.SetDeadline(time.Now().Add(patience)))
	return l
}

func proxied(t *testing.T) (*Proxy, *net.TCPListener) {
	l := listen(t)
	return ProxyFor(t, l.Addr().String()), l
}

func dial(t *testing.T, p *Proxy) net.Conn {
	client, err := net.Dial("tcp", p.Addr)
	must(t, err)
	t.Cleanup(func() { client.Close() })
	return client
}

// connect returns both ends of a connection through p that is known to work.
func connect(t *testing.T, p *Proxy, l net.Listener) (client, server net.Conn) {
	t.Helper()
	client = dial(t, p)
	server, err := l.Accept()
	must(t, err)
	t.Cleanup(func() { server.Close() })
	wantPassage(t, client, server)
	return client, server
}

func send(t *testing.T, to net.Conn, text string) {
	t.Helper()
	_, err := io.WriteString(to, text)
	must(t, err)
}

func wantText(t *testing.T, from net.Conn, want string) {
	t.Helper()
	must(t, from.SetReadDeadline(time.Now().Add(patience)))
	got := make([]byte, len(want))
	if _, err := io.ReadFull(from, got); string(got) != want {
		t.Fatalf("read %q and the error %v, want %q", got, err, want)
	}
}

func wantPassage(t *testing.T, client, server net.Conn) {
	t.Helper()
	send(t, client, "ping")
	wantText(t, server, "ping")
	send(t, server, "pong")
	wantText(t, client, "pong")
}

func wantReadError(t *testing.T, from net.Conn, within time.Duration, want error) {
	t.Helper()
	must(t, from.SetReadDeadline(time.Now().Add(within)))
	if n, err := from.Read(make([]byte, 1)); !errors.Is(err, want) {
		t.Fatalf("read %d bytes and the error %v, want %v", n, err, want)
	}
}

func wantSilence(t *testing.T, from net.Conn) {
	t.Helper()
	wantReadError(t, from, 100*time.Millisecond, os.ErrDeadlineExceeded)
}

func TestDelayHoldsEachDirection(t *testing.T) {
	t.Parallel()
	p, l := proxied(t)
	client, server := connect(t, p, l)
	for _, delay := range []time.Duration{1500 * time.Microsecond, 2 * time.Second} {
		p.Delay(delay)
		began := time.Now()
		wantPassage(t, client, server)
		if took := time.Since(began); took < 2*delay {
			t.Errorf("a round trip took %v at %v each way", took, delay)
		}
	}
}

func TestDelayKeepsOrderAndPipelining(t *testing.T) {
	t.Parallel()
	p, l := proxied(t)
	client, server := connect(t, p, l)
	var sent string
	for i := range 200 { // delayed one after another, they would outlast the read's deadline
		p.Delay(time.Duration(i%3) * time.Second)
		text := string(rune('0' + i))
		send(t, client, text)
		sent += text
		time.Sleep(time.Millisecond)
	}
	client.Close()
	wantText(t, server, sent)
	wantReadError(t, server, patience, io.EOF)
}

func TestCloseDiscardsWhatIsDelayed(t *testing.T) {
	p, l := proxied(t)
	client, server := connect(t, p, l)
	p.Delay(time.Hour)
	send(t, client, "late")
	wantSilence(t, server)
	must(t, p.Close())
	wantReadError(t, server, patience, io.EOF)
}

func TestDarkConnectionsPassNeitherDataNorCloses(t *testing.T) {
	p, l := proxied(t)
	leavingClient, server := connect(t, p, l)
	client, leavingServer := connect(t, p, l)
	p.Darken()
	for _, leaving := range []net.Conn{leavingClient, leavingServer} {
		send(t, leaving, "lost")
		leaving.Close()
	}
	connect(t, p, l)
	wantSilence(t, server)
	wantSilence(t, client)
}

func TestVanishedHostDarkensNewConnectionsUntilItReturns(t *testing.T) {
	p, l := proxied(t)
	before, server := connect(t, p, l)
	p.Vanish(true)
	during := dial(t, p)
	for deadline := time.Now().Add(patience); p.Conns() < 2 && time.Now().Before(deadline); {
		time.Sleep(time.Millisecond)
	}
	p.Vanish(false)
	send(t, before, "lost")
	send(t, during, "lost")
	connect(t, p, l) // would accept during's connection, had that reached the server
	wantSilence(t, server)
	wantSilence(t, during)
}

func TestResetReachesBothEnds(t *testing.T) {
	p, l := proxied(t)
	darkClient, darkServer := connect(t, p, l)
	p.Darken()
	client, server := connect(t, p, l)
	p.Reset()
	for _, end := range []net.Conn{client, server, darkClient, darkServer} {
		wantReadError(t, end, patience, syscall.ECONNRESET)
	}
	connect(t, p, l)
}

func TestRetargetMovesOnlyNewConnections(t *testing.T) {
	p, old := proxied(t)
	client, server := connect(t, p, old)
	next := listen(t)
	p.Retarget(next.Addr().String())
	connect(t, p, next)
	wantPassage(t, client, server)
}
