package main

import (
	"bufio"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/idempotency/idempotency/integration/consumers/internal/consumertest"
)

// followDocs builds the program that a reader of two pages would paste together, and runs it.
func followDocs(t *testing.T, s *shop) {
	var pages string
	for _, name := range []string{"kafka.md", "telemetry.md"} {
		page, err := os.ReadFile(filepath.Join("../../../docs", name))
		must(t, err)
		pages += string(page)
	}
	find := func(pattern string) [][]string {
		t.Helper()
		matches := regexp.MustCompile(pattern).FindAllStringSubmatch(pages, -1)
		if matches == nil {
			t.Fatalf("the docs have no %s", pattern)
		}
		return matches
	}
	s.exec("DROP TABLE orders, parked_records;" + find("(?s)```sql\n(CREATE.*?)```")[0][1])

	dir := t.TempDir()
	program := filepath.Join(dir, "billing")
	build := exec.CommandContext(t.Context(), "go", "build", "-ldflags=-s", "-o", program)
	wiring := find("(?s)```go\n(if guard.Observe.*?)```")[0][1]
	for _, file := range find("(?s)`(\\w+\\.go)`[^`]*```go\n((?://[^\n]*\n)?package main\n.*?)```") {
		path := filepath.Join(dir, file[1])
		must(t, os.WriteFile(path, []byte(strings.Replace(file[2], "c := consumer{", wiring+"c := consumer{", 1)), 0o644))
		build.Args = append(build.Args, path)
	}
	if out, err := build.CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, out)
	}

	samples := find("(?s)<<'EOF'\n(.*?)\nEOF")
	s.publish(0, strings.Split(samples[0][1], "\n")...)
	stop := s.start()
	s.wantCommitted(5, 0)
	s.wantOnce(2, "3", "4")
	stop()

	s.publish(0, strings.Split(samples[1][1], "\n")...)
	cmd := s.command(program)
	cmd.Env = append(cmd.Env, "METRICS_ADDR=127.0.0.1:0")
	stderr, err := cmd.StderrPipe()
	must(t, err)
	must(t, cmd.Start())
	t.Cleanup(func() { _ = cmd.Wait() })
	line, _ := bufio.NewReader(stderr).ReadString('\n')
	_, url, ok := strings.Cut(strings.TrimSpace(line), "metrics are at ")
	if !ok {
		t.Fatalf("the program began with %q", line)
	}

	// The sample output, and every metric that a query names.
	promised := find(`(?m)^idempotency_.*\} \d+$|\bidempotency_\w+_(?:total|bucket|sum|count)\b`)
	consumertest.Eventually(t, "missing from the metrics", func() (missing []string) {
		response, err := http.Get(url)
		must(t, err)
		defer response.Body.Close()
		metrics, err := io.ReadAll(response.Body)
		must(t, err)
		for _, text := range promised {
			if !strings.Contains(string(metrics), text[0]) {
				missing = append(missing, text[0])
			}
		}
		return missing
	})
}
