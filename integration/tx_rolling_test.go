package integration

import (
	"bufio"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"
)

const firstRelease = "e6f99fa"

// buildReleasedWorker compiles testdata/released with the library as it was released.
func buildReleasedWorker(t *testing.T) (program string) {
	if exec.Command("git", "cat-file", "-e", firstRelease).Run() != nil {
		t.Skip("a shallow clone or an export lacks the commit", firstRelease)
	}
	dir := t.TempDir()
	archive, module := filepath.Join(dir, "release.tar"), filepath.Join(dir, "integration")
	program = filepath.Join(dir, "released-worker")
	noFault(t, os.CopyFS(filepath.Join(module, "released"), os.DirFS("testdata/released")))
	for _, args := range [][]string{
		{"git", "-C", "..", "archive", "-o", archive, firstRelease},
		{"tar", "-xf", archive, "-C", dir},
		{"go", "-C", module, "build", "-buildvcs=false", "-o", program, "./released"},
	} {
		if out, err := exec.CommandContext(t.Context(), args[0], args[1:]...).CombinedOutput(); err != nil {
			t.Fatalf("%v: %v\n%s", args, err, out)
		}
	}
	return program
}

// A released worker holds its row by a lock and knows no heartbeat, so it takes over
// from a new one that is still running.
func TestRollingDeployWritesEachRowOnce(t *testing.T) {
	program := buildReleasedWorker(t)
	eachAtOnce(t, func(t *testing.T, b backend) {
		database, tests := startTxDatabase(t, b), map[string]func(*testing.T){}
		for _, wrapper := range txWrappers {
			for _, attempts := range []int{0, 5} {
				tests[fmt.Sprintf("%s,MaxAttempts=%d", wrapper.name, attempts)] = func(t *testing.T) {
					txRig{txDatabase: database, txWrapper: wrapper, poolSize: 16}.open(t).besideReleased(t, program, attempts)
				}
			}
		}
		runTogether(t, 8, tests)
	}, "pgx", "mariadb")
}

func (r *txRig) besideReleased(t *testing.T, program string, attempts int) {
	const pause = 3 * txLease
	old := exec.CommandContext(t.Context(), program, "-driver", r.driver, "-dsn", r.address, "-table", r.table, "-ledger", string(r.ledger),
		"-lease", txLease.String(), "-pause", pause.String(), "-attempts", fmt.Sprint(attempts))
	old.Stderr = os.Stderr
	in, err := old.StdinPipe()
	noFault(t, err)
	out, err := old.StdoutPipe()
	noFault(t, err)
	noFault(t, old.Start())
	t.Cleanup(func() { _ = old.Wait() })

	// A worker that begins a message sends its copy to the other, if that has had none.
	messages, g := txMessages(9), r.one.guard()
	g.Lease, g.MaxAttempts = txLease, attempts
	toOld, toNew := map[string]func(){}, map[string]func(){}
	consume := r.one.wrap(g, r.writeThen(func(c *txCall) error { toOld[c.messages[0]](); time.Sleep(pause); return nil }))
	var deliveries sync.WaitGroup
	defer deliveries.Wait()
	for _, m := range messages {
		toOld[m] = sync.OnceFunc(func() { _, _ = fmt.Fprintln(in, m) })
		toNew[m] = sync.OnceFunc(func() { deliveries.Go(func() { wantErr(t, consume.deliver(t.Context(), m), nil); toOld[m]() }) })
	}
	for i, m := range messages { // to the old one first, to the new one, or to both
		if i%3 != 1 {
			toOld[m]()
		}
		if i%3 != 0 {
			toNew[m]()
		}
	}
	for lines, ended := bufio.NewScanner(out), 0; ended < len(messages); {
		if !lines.Scan() {
			t.Fatal("the released worker has exited")
		}
		words := strings.SplitN(lines.Text(), " ", 3)
		if toNew[words[1]](); words[0] == "ended" {
			ended++
			wantEqual(t, "the released worker's result", words[2], "<nil>")
		}
	}
	deliveries.Wait()
	r.wantRows(t, 1, messages...)
}
