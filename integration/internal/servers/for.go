package servers

import (
	"errors"
	"io"
	"os"
	"testing"
)

// For starts a server for the length of a test, as in For(t, Redis). A missing
// program skips the test, except under CI=true, where a skip would go unseen.
func For[S io.Closer](t testing.TB, start func(...string) (S, error), args ...string) S {
	t.Helper()
	s, err := start(args...)
	return own(t, s, err)
}

// ProxyFor starts a proxy to target for the length of a test.
func ProxyFor(t testing.TB, target string) *Proxy {
	t.Helper()
	p, err := NewProxy(target)
	return own(t, p, err)
}

func own[S io.Closer](t testing.TB, s S, err error) S {
	t.Helper()
	if errors.Is(err, ErrNotInstalled) && os.Getenv("CI") != "true" {
		t.Skip(err)
	}
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if err := s.Close(); err != nil {
			t.Error(err)
		}
	})
	return s
}
