package integration

import (
	"context"
	"crypto/rand"
	"strings"
	"testing"

	"github.com/idempotency/idempotency/redisstore"
)

// A record from a newer release makes the store quote its id.
func TestErrorsKeepIDsAndHidePasswords(t *testing.T) {
	ids := []string{"https://user:name@shop.example/orders/1", "reset?password=7&x", "a:b@tcp(host)", `parse "amqp://x"`}
	eachAtOnce(t, func(t *testing.T, b backend) {
		_, address := b.borrow(t)
		if b.driver == "pgx" || b.driver == "postgres" { // the server trusts any
			address = strings.Replace(address, "@", ":"+secretWord+"@", 1)
		}
		namespace := rand.Text()
		c := b.connect(t, address, namespace)
		g := c.guard()
		g.Wait = -1
		for _, id := range ids {
			noFault(t, c.store.Remember(t.Context(), id))
			if b.redis == nil {
				awaitCondition(t, "the format changes", func() bool {
					_, err := c.db.Exec("UPDATE idempotency_keys SET format = 2")
					return err == nil
				})
			} else {
				b.redisClient(t, address).Do(t.Context(), []redisstore.Command{{Name: []string{"SET"}, Key: "idempotency:" + namespace + ":" + id, Args: []string{"2:"}}})
			}
			quoted := strings.ReplaceAll(id, `"`, `\"`)
			wantRefusal(t, quoted, func(ctx context.Context) error { _, err := c.store.Seen(ctx, id); return err })
			wantRefusal(t, quoted, func(ctx context.Context) error { return c.store.Forget(ctx, id) })
			wantRefusal(t, quoted, func(ctx context.Context) error { return g.Wrap(decline)(ctx, id) })
		}
	})
}

// Here the server quotes the id, from a rule that the user has added to the table.
func TestServersErrorKeepsTheID(t *testing.T) {
	const id = "https://user:name@shop.example/1?password=7"
	eachAtOnce(t, func(t *testing.T, b backend) {
		_, address := b.borrow(t)
		g := b.connect(t, address, "billing").guard()
		g.Wait = -1
		rule := []string{`CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN RAISE 'refused "%"', convert_from(NEW.id, 'UTF8'); END$$`,
			"CREATE TRIGGER refuse BEFORE INSERT ON idempotency_keys FOR EACH ROW EXECUTE PROCEDURE refuse()"}
		if b.driver == "mysql" {
			rule = []string{`CREATE TRIGGER refuse BEFORE INSERT ON idempotency_keys FOR EACH ROW BEGIN
  SET @why = CONCAT('refused "', CONVERT(NEW.id USING utf8mb4), '"'); SIGNAL SQLSTATE '45000' SET MESSAGE_TEXT = @why; END`}
		}
		execAll(t, b.openDB(t, address), rule...)
		wantRefusal(t, id, func(ctx context.Context) error { return g.Wrap(decline)(ctx, id) })
	}, sqlServers...)
}
