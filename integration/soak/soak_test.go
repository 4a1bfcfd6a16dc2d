package main

import (
	"errors"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/idempotency/idempotency/integration/internal/servers"
)

func TestShortSoakKeepsEveryGuarantee(t *testing.T) {
	var report strings.Builder
	err := soak(t.Context(), settings{length: 4 * time.Second, lease: 500 * time.Millisecond, retention: time.Hour, rate: 20, seed: 1}, &report)
	if errors.Is(err, servers.ErrNotInstalled) && os.Getenv("CI") != "true" {
		t.Skip(err)
	}
	if t.Log(report.String()); err != nil {
		t.Fatal(err)
	}
	if n := strings.Count(report.String(), " 80 orders,"); n != 5 {
		t.Errorf("the report has %d consumers with all their orders, want 5", n)
	}
}
