package servers

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestMissingChosenBuildFailsInsteadOfSkipping(t *testing.T) {
	for variable, start := range map[string]func(...string) (*Server, error){postgresBin: Postgres, redisBin: Redis, mySQLBin: MariaDB} {
		t.Setenv(variable, t.TempDir())
		if _, err := start(); err == nil || errors.Is(err, ErrNotInstalled) || !strings.Contains(err.Error(), variable) {
			t.Errorf("%s: got the error %v", variable, err)
		}
	}
}

func TestChosenBuildIsTheOneThatRuns(t *testing.T) {
	usual := For(t, Redis).argv[0]
	chosen := filepath.Join(t.TempDir(), "valkey-server")
	must(t, os.Symlink(usual, chosen))
	t.Setenv(redisBin, filepath.Dir(chosen))
	if got := For(t, Redis).argv[0]; got != chosen {
		t.Errorf("ran %s, want %s", got, chosen)
	}
}
