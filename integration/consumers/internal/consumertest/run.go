package consumertest

import (
	"bufio"
	"context"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"
)

const mainEnv = "IDEMPOTENCY_TEST_MAIN"

// Main is a program's TestMain. It lets the suite run the test binary as the program.
func Main(m *testing.M, main func()) {
	if os.Getenv(mainEnv) != "" {
		main()
		return
	}
	m.Run()
}

// terminate runs the real main, with its own handler and store.
func terminate(t *testing.T, b Broker, args []string) {
	b.Reset(t)
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	command := func(args ...string) *exec.Cmd {
		cmd := exec.CommandContext(ctx, os.Args[0], args...)
		cmd.Env = append(os.Environ(), mainEnv+"=1")
		return cmd
	}
	if out, err := command().CombinedOutput(); err == nil || !strings.Contains(string(out), "usage") {
		t.Errorf("with no URL: %v, %q; want a usage error", err, out)
	}

	for _, id := range []string{"a", "a", "b"} {
		b.Publish(t, id, id)
	}
	cmd := command(args...)
	cmd.Stderr = t.Output()
	stdout, err := cmd.StdoutPipe()
	Must(t, err)
	Must(t, cmd.Start())
	var lines []string
	for s := bufio.NewScanner(stdout); s.Scan(); {
		if lines = append(lines, s.Text()); len(lines) == 2 {
			Must(t, cmd.Process.Signal(syscall.SIGTERM))
		}
	}
	if err := cmd.Wait(); err != nil || !slices.Equal(lines, []string{"charged a", "charged b"}) {
		t.Errorf("printed %q and ended with %v; want a and b charged, and a clean exit", lines, err)
	}
}

// Start runs a consumer until stop or the end of the test. It must return nil.
func Start(t *testing.T, consume func(context.Context) error) (stop func()) {
	ctx, cancel := context.WithCancel(t.Context())
	done := make(chan struct{})
	go func() {
		defer close(done)
		if err := consume(ctx); err != nil {
			t.Errorf("the consumer failed: %v", err)
		}
	}()
	stop = sync.OnceFunc(func() {
		cancel()
		Receive(t, done)
	})
	t.Cleanup(stop)
	return stop
}

// Must ends the test on an error.
func Must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// Receive returns the next value of c, or ends the test.
func Receive[T any](t *testing.T, c <-chan T) (v T) {
	t.Helper()
	select {
	case v = <-c:
	case <-time.After(patience):
		t.Fatal("timed out")
	}
	return v
}

// Eventually polls until get returns want, as brokers apply acks in their own time.
func Eventually[T comparable](t *testing.T, what string, get func() []T, want ...T) {
	t.Helper()
	deadline := time.Now().Add(patience)
	for got := get(); !slices.Equal(got, want); got = get() {
		if time.Now().After(deadline) {
			t.Fatalf("%s: %v, want %v", what, got, want)
		}
		time.Sleep(10 * time.Millisecond)
	}
}
