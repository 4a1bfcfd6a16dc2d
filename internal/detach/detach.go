// Package detach calls a user's store where its panic would have nowhere to go.
package detach

import (
	"errors"
	"fmt"
	"runtime/debug"
)

// Call returns the result of f, or its panic as an error.
func Call(f func() error) (err error) {
	defer func() {
		if p := recover(); p != nil {
			err = fmt.Errorf("the store panicked: %v\n%s", p, debug.Stack())
		}
	}()
	return f()
}

var errExited = errors.New("the store ended its goroutine")

// Go is Call on a new goroutine. Nobody need read the result.
func Go(f func() error) <-chan error {
	result := make(chan error, 1)
	go func() {
		err := errExited
		defer func() { result <- err }()
		err = Call(f)
	}()
	return result
}
