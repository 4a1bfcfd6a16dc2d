package integration

import (
	"bytes"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/mod/module"
	modzip "golang.org/x/mod/zip"
)

// TestInstall is a user outside the checkout, with no network.
func TestInstall(t *testing.T) {
	release := module.Version{Path: "github.com/idempotency/idempotency", Version: "v0.1.0"}
	run := func(t *testing.T, dir string, env []string, args ...string) string {
		t.Helper()
		cmd := exec.CommandContext(t.Context(), args[0], args[1:]...)
		cmd.Dir, cmd.Env = dir, append(os.Environ(), env...)
		out, err := cmd.CombinedOutput()
		if err != nil {
			t.Fatalf("%v: %v\n%s", args, err, out)
		}
		return string(out)
	}

	proxy, repo := t.TempDir(), t.TempDir()
	base := filepath.Join(proxy, release.Path, "@v", release.Version)
	var zip bytes.Buffer
	noFault(t, modzip.CreateFromDir(&zip, release, ".."))
	goMod, err := os.ReadFile("../go.mod")
	noFault(t, err)
	noFault(t, os.MkdirAll(filepath.Dir(base), 0o755))
	noFault(t, os.WriteFile(base+".zip", zip.Bytes(), 0o644))
	noFault(t, os.WriteFile(base+".mod", goMod, 0o644))
	noFault(t, os.WriteFile(base+".info", []byte(`{"Version":"`+release.Version+`"}`), 0o644))
	noFault(t, os.WriteFile(filepath.Join(filepath.Dir(base), "list"), []byte(release.Version), 0o644))
	noFault(t, modzip.Unzip(repo, release, base+".zip"))
	// In a git worktree .git is a file, which the zip keeps. It leads to the real repository.
	noFault(t, os.RemoveAll(filepath.Join(repo, ".git")))
	run(t, repo, nil, "sh", "-c", "unset $(git rev-parse --local-env-vars) && git init -q && git add . && git -c user.name=test -c user.email= commit -qm release && git tag "+release.Version)

	for name, env := range map[string][]string{
		"module zip": {"GOPROXY=file://" + proxy},
		"git URL": {"GOPROXY=direct", "GIT_ALLOW_PROTOCOL=file", "GIT_CONFIG_COUNT=1",
			"GIT_CONFIG_KEY_0=url.file://" + repo + ".insteadOf", "GIT_CONFIG_VALUE_0=https://" + release.Path},
	} {
		t.Run(name, func(t *testing.T) {
			user := t.TempDir()
			env := append(env, "GOSUMDB=off", "GOMODCACHE="+t.TempDir(), "GOFLAGS=-modcacherw")
			run(t, user, env, "go", "mod", "init", "user")
			run(t, user, env, "go", "get", release.String())
			if out := run(t, user, env, "go", "run", release.Path+"/examples/orders"); !strings.Contains(out, "4 ran, 3 skipped") {
				t.Errorf("the example printed:\n%s", out)
			}
			sums, err := os.ReadFile(filepath.Join(user, "go.sum"))
			if err != nil || bytes.Count(sums, []byte("\n")) != 2 || bytes.Count(sums, []byte(release.Path+" ")) != 2 {
				t.Errorf("go.sum has %q, %v", sums, err)
			}
		})
	}
}
