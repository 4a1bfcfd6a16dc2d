// Package integration tests the stores on real servers, which it starts on
// loopback. The module holds every dependency that the library does without.
package integration
