package servers

import (
	"errors"
	"fmt"
	"os/exec"
	"path/filepath"
	"slices"
)

// ErrNotInstalled is wrapped by the error for a server program that is missing.
var ErrNotInstalled = errors.New("not installed")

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
