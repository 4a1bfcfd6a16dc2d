package setup_test

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/setup"
)

// What drivers say when they cannot connect.
var leaks = []string{
	"cannot parse `postgres://app:hunter2@db:port/shop`: invalid port",
	`parse "redis://:hunter2@cache:port": invalid port`,
	`missing "=" after "hunter2" in connection info string"`,
	"dial app:hunter2: unknown network app:hunter2",
	"connecting to postgres://app:hunter2@db/shop failed",
	"connecting to app:hunter2@tcp(db)/shop failed",
	"connecting with host=db password=hunter2 failed",
	"connecting with host=db PASSWORD = 'a hunter2' failed",
}

var lookAlikes = []string{
	"https://user:1@example.com/orders/7", "mailto://a:b@c", "job:7@tcp(east)", "reset?password=7", "password='a\n\"b\"",
}

func TestWrapKeepsIDsThatLookLikeSecrets(t *testing.T) {
	for _, id := range lookAlikes {
		for _, format := range []string{"the record of %q is corrupt", `the key "shop:%s" is corrupt`, "Duplicate entry 'shop-%s' for key"} {
			cause := fmt.Errorf(format, id)
			err := setup.Wrap("store", cause, idempotency.Claim{ID: "other"}, idempotency.Claim{ID: id})
			if err.Error() != "store: "+cause.Error() || !errors.Is(err, cause) {
				t.Errorf("%q became %q", cause, err)
			}
		}
	}
}

// Producers choose the ids, so some are pieces of the text around a password.
func TestWrapHidesPasswordsWhateverTheIDs(t *testing.T) {
	for _, leak := range leaks {
		for _, id := range append([]string{"", "a", ":", "://", "app:", "redis://", "=", "= ", "PASSWORD = "}, lookAlikes...) {
			text := setup.Wrap("store", errors.New(leak), idempotency.Claim{ID: id}).Error()
			if strings.Contains(text, "hunter2") || strings.Contains(text, "\x00") {
				t.Errorf("with the id %q, the error is %q", id, text)
			}
		}
	}
}

func TestWrapHidesAPasswordBesideAnID(t *testing.T) {
	for _, leak := range leaks {
		for _, id := range lookAlikes {
			text := setup.Wrap("store", fmt.Errorf("claiming %q: %s", id, leak), idempotency.Claim{ID: id}).Error()
			if strings.Contains(text, "hunter2") || !strings.HasPrefix(text, fmt.Sprintf("store: claiming %q: ", id)) {
				t.Errorf("with the id %q, the error is %q", id, text)
			}
		}
	}
}

func TestWrapOfNilIsNil(t *testing.T) {
	if err := setup.Wrap("store", nil, idempotency.Claim{ID: "a"}); err != nil {
		t.Errorf("got %v", err)
	}
}
