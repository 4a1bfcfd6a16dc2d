// Package setup holds what the shared stores' constructors have in common.
package setup

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/short"
)

var validNamespace = regexp.MustCompile(`^[A-Za-z0-9._-]{1,128}$`)

// Check validates a namespace and a TTL, and returns the retention in milliseconds.
func Check(namespace string, ttl time.Duration) (int64, error) {
	if !validNamespace.MatchString(namespace) {
		return 0, fmt.Errorf("the namespace %q must name the consumer in 1 to 128 letters, digits, '.', '_' or '-'", namespace)
	}
	if ttl < 0 {
		return 0, fmt.Errorf("the TTL is %v; make it positive, or 0 for 24 hours", ttl)
	}
	return Millis(cmp.Or(ttl, 24*time.Hour)), nil
}

// Millis rounds up, and adds one for the server's clock, which rounds down.
func Millis(d time.Duration) int64 { return int64((d-1)/time.Millisecond) + 2 }

// ProbeRetention is a store's retention in milliseconds during Probe. The user's
// own may be too short for a slow server to read a record back.
const ProbeRetention = 60_000

// Probe takes a made-up id through its life, so that a missing permission, a
// read-only replica, an old server or a wrong column shows before any message.
func Probe(ctx context.Context, pkg string, store idempotency.Claimer) error {
	id := (rand.Text() + strings.Repeat("\x00\xff", short.Max))[:short.Verbatim]
	claims := []idempotency.Claim{{ID: id + "long", Token: 1<<62 + 1, Add: 1, Fingerprint: id}}
	c := &claims[0]
	claim := func(want idempotency.ClaimState) error {
		if err := errors.Join(store.Claim(ctx, claims, time.Minute), c.Err); err != nil {
			return err
		}
		if c.State != want || c.Fingerprint != id {
			return errors.New(pkg + ": a test record did not read back as it was written")
		}
		return nil
	}
	for range 2 { // the second time, the claim has to recognize itself
		if err := claim(idempotency.Acquired); err != nil {
			return err
		}
	}
	c.State = idempotency.Done
	if err := errors.Join(store.Finish(ctx, claims), c.Err); err != nil {
		return err
	}
	return errors.Join(claim(idempotency.Done), store.Forget(ctx, c.ID))
}

// A driver that cannot parse its address quotes it, or a piece of it. Nobody can
// tell where the password is in a malformed address, so the whole quotation goes.
var redactions = []struct {
	quotation *regexp.Regexp
	with      string
}{
	{regexp.MustCompile("(?s)cannot parse `.*`"), "cannot parse the address"},                             // pgx
	{regexp.MustCompile(`(?s)\bparse "[\w+]+://.*`), "the URL is malformed; check its port and escaping"}, // net/url
	{regexp.MustCompile(`(?s)missing "=" after ".*"`), `missing "=" after a word`},                        // lib/pq
	{regexp.MustCompile(`(?s)dial .*unknown network.*`), "unknown network; check the DSN's @tcp(...)"},    // MySQL

	// Other drivers, and well-formed addresses.
	{regexp.MustCompile(`(?is)(://[^:/@\s]*:).*(@)|(\b[\w.-]+:)\S*(@(?:tcp|unix)\()|(password\s*=\s*)(?:'[^']*'|[^\s&]*)`), "$1$3${5}xxxxx$2$4"},
}

// Wrap prefixes err with a package's name, and hides any password in its text. Where
// that quotes the id of one of the claims, the id stays as it is.
func Wrap(pkg string, err error, claims ...idempotency.Claim) error {
	if err == nil {
		return nil
	}
	var hide, restore []string
	for _, c := range claims {
		id := short.Form(c.ID)
		// After a final "=", a quote may as well open a password as close the id.
		if !strings.ContainsAny(id, ":=") || strings.HasSuffix(strings.TrimSpace(id), "=") {
			continue
		}
		for _, quoted := range [...]string{strconv.Quote(id)[1:], id + `"`, id + "'"} {
			mark := "\x00" + strconv.Itoa(len(hide)) + "\x00"
			hide, restore = append(hide, quoted, mark), append(restore, mark, quoted)
		}
	}
	text := strings.NewReplacer(hide...).Replace(err.Error())
	for _, r := range redactions {
		text = r.quotation.ReplaceAllString(text, r.with)
	}
	return &redacted{pkg + ": " + strings.NewReplacer(restore...).Replace(text), err}
}

type redacted struct {
	text  string
	cause error
}

func (e *redacted) Error() string { return e.text }
func (e *redacted) Unwrap() error { return e.cause }
