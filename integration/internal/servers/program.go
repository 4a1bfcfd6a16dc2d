package servers

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
)

// ErrNotInstalled is wrapped by the error for a server program that is missing.
var ErrNotInstalled = errors.New("not installed")

// Each of these environment variables can name the bin directory of a build to
// run in place of Debian's.
const (
	postgresBin = "SERVERS_POSTGRES_BIN"
	redisBin    = "SERVERS_REDIS_BIN" // Redis or Valkey
	mySQLBin    = "SERVERS_MYSQL_BIN" // Oracle's MySQL, in place of MariaDB
)

// choose returns the first of programs in the directory that variable names,
// or finds the first as usual if it is unset. A chosen build that is missing is
// not ErrNotInstalled: a skipped test would pass for that build's success.
func choose(variable, debianPackage string, programs ...string) (string, error) {
	dir := os.Getenv(variable)
	if dir == "" {
		return find(programs[0], debianPackage)
	}
	for _, program := range programs {
		if path, err := exec.LookPath(filepath.Join(dir, program)); err == nil {
			return filepath.Abs(path)
		}
	}
	return "", fmt.Errorf("servers: %s=%s has no %s", variable, dir, programs[0])
}

func find(program, debianPackage string) (string, error) {
	postgres, _ := filepath.Glob("/usr/lib/postgresql/*/bin/" + program)
	slices.Reverse(postgres) // newest first
	// RabbitMQ's directory precedes PATH, where Debian puts a wrapper that
	// switches to the system node's user and files.
	for _, place := range append([]string{"/usr/lib/rabbitmq/bin/" + program, program, "/usr/sbin/" + program}, postgres...) {
		if path, err := exec.LookPath(place); err == nil {
			return path, nil
		}
	}
	return "", fmt.Errorf("servers: %s is %w: install the Debian package %s", program, ErrNotInstalled, debianPackage)
}
