package main

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path"
	"strings"
	"testing"
	"time"

	"github.com/aws/aws-lambda-go/events"

	"github.com/idempotency/idempotency/integration/consumers/internal/consumertest"
	"github.com/idempotency/idempotency/integration/internal/servers"
)

const mainEnv = "IDEMPOTENCY_TEST_LAMBDA"

func TestMain(m *testing.M) {
	if os.Getenv(mainEnv) != "" {
		main()
		return
	}
	m.Run()
}

// runProgram gives the real main one event, from a stand-in for Lambda's runtime
// API on loopback. The answer is the endpoint that it posted to, and the body.
func runProgram(t *testing.T, event events.SQSEvent, env ...string) (answer, printed string) {
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	answers := make(chan string, 1)
	api := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch {
		case r.Method == http.MethodPost:
			body, _ := io.ReadAll(r.Body)
			answers <- path.Base(r.URL.Path) + " " + strings.TrimSpace(string(body))
			w.WriteHeader(http.StatusAccepted)
		case len(answers) > 0:
			w.WriteHeader(http.StatusGone) // which ends the program
		default:
			w.Header().Set("Lambda-Runtime-Aws-Request-Id", "1")
			w.Header().Set("Lambda-Runtime-Deadline-Ms", fmt.Sprint(time.Now().Add(time.Minute).UnixMilli()))
			_ = json.NewEncoder(w).Encode(event) // a failure shows in the answer
		}
	}))
	defer api.Close()
	cmd := exec.CommandContext(ctx, os.Args[0])
	cmd.Env = append([]string{mainEnv + "=1", "AWS_LAMBDA_RUNTIME_API=" + api.Listener.Addr().String()}, env...)
	cmd.Stderr = t.Output()
	out, _ := cmd.Output() // lambda.Start never ends well
	consumertest.Must(t, ctx.Err())
	if len(answers) > 0 {
		answer = <-answers
	}
	return answer, string(out)
}

func TestProgramNamesFailuresOnlyWhenToldThatItMay(t *testing.T) {
	t.Parallel()
	url := "REDIS_URL=" + servers.For(t, servers.Redis).URL
	event := batch(standard, "aab")
	if answer, printed := runProgram(t, event, url); !strings.HasPrefix(answer, "response ") || printed != "charged a\ncharged b\n" {
		t.Errorf("answered %q and printed %q; want a and b charged once", answer, printed)
	}

	event.Records[2].Body = "other content"
	if answer, printed := runProgram(t, event, url); !strings.HasPrefix(answer, "error ") || printed != "" {
		t.Errorf("by default, answered %q and printed %q; want an error and no charge", answer, printed)
	}
	const want = `response {"batchItemFailures":[{"itemIdentifier":"b"}]}`
	if answer, printed := runProgram(t, event, url, "REPORT_BATCH_ITEM_FAILURES=true"); answer != want || printed != "" {
		t.Errorf("answered %q and printed %q; want %q and no charge", answer, printed, want)
	}
}

func TestProgramTakesNoEventWithoutAStore(t *testing.T) {
	t.Parallel()
	if answer, printed := runProgram(t, batch(standard, "a")); answer != "" || printed != "" {
		t.Errorf("answered %q and printed %q", answer, printed)
	}
}
