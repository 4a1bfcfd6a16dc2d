package moving

import (
	"context"
	"database/sql"
	"fmt"
	"testing"

	"github.com/idempotency/idempotency/sqlstore"
)

func TestInTransactions(t *testing.T) {
	t.Parallel()
	for _, d := range databases {
		t.Run(d.name, func(t *testing.T) {
			t.Parallel()
			d := d.open(t)
			t.Run("moving from a table applies each order once", d.moveFromTable)
			t.Run("changing the key applies each order once", d.changeKey)
			t.Run("an import takes many ids, with copies among them", func(t *testing.T) { importMany(t, d.store(t, "many")) })
		})
	}
}

func (d database) moveFromTable(t *testing.T) {
	r := newRollout(t)
	handle, store := d.newLedger(r), d.store(t, "billing")
	guard := Guard{Store: store, Key: byID}
	old, bridge, final := d.oldWorker(handle), BridgeTable(guard, d.insert, byID, handle), sqlstore.WrapTx(guard, handle)

	r.serve(old)
	r.serve(old)
	r.recent = r.recent[30:] // the store learns of these only by the import
	r.serve(old, bridge)
	r.during(bridge, func() error { return ImportTable(t.Context(), d.DB, store) })
	r.replay()
	r.serve(bridge, final)
	d.exec(t, "DROP TABLE processed_messages")
	r.serve(final)
	r.wantEachOnce(d.ledger(t))
}

func (d database) changeKey(t *testing.T) {
	r := newRollout(t)
	handle, store := d.newLedger(r), d.store(t, "by-order")
	before, after := Guard{Store: d.store(t, "by-id"), Key: byID}, Guard{Store: store, Key: byOrder}
	old, final := sqlstore.WrapTx(before, handle), sqlstore.WrapTx(after, handle)
	first, second := BridgeTable(before, d.insert, byOrder, handle), BridgeTable(after, d.insert, byOrder, handle)

	r.serve(old)
	r.serve(old, first)
	r.retire() // as waiting for the TTL does
	r.serve(first)
	unseen := r.recent
	r.retire()
	r.serve(first, second)
	r.during(second, func() error { return ImportTable(t.Context(), d.DB, store) })
	r.recent = append(r.recent, unseen...)
	r.serve(second, final)
	r.wantEachOnce(d.ledger(t))
}

// oldWorker is the hand-made code, which knows nothing of the library.
func (d database) oldWorker(handle TxHandler) Handler {
	return func(ctx context.Context, m Message) error {
		tx, err := d.BeginTx(ctx, nil)
		if err != nil {
			return err
		}
		defer tx.Rollback()
		result, err := tx.ExecContext(ctx, d.insert, m.ID)
		if err != nil {
			return err
		}
		if n, err := result.RowsAffected(); err != nil || n == 0 {
			return err
		}
		if err := handle(ctx, tx, m); err != nil {
			return err
		}
		return tx.Commit()
	}
}

// newLedger makes the tables afresh, and returns the handler that writes the ledger.
func (d database) newLedger(r *rollout) TxHandler {
	d.exec(r.T, "DROP TABLE IF EXISTS ledger, processed_messages")
	d.exec(r.T, "CREATE TABLE ledger (order_id text)")
	d.exec(r.T, "CREATE TABLE processed_messages (id varchar(100) PRIMARY KEY)")
	return func(ctx context.Context, tx *sql.Tx, m Message) error {
		if _, err := tx.ExecContext(ctx, fmt.Sprintf("INSERT INTO ledger VALUES ('%s')", m.OrderID)); err != nil {
			return err
		}
		return r.work(m)
	}
}

func (d database) ledger(t *testing.T) map[string]int {
	rows, err := d.QueryContext(t.Context(), "SELECT order_id FROM ledger")
	must(t, err)
	defer rows.Close()
	entries := map[string]int{}
	for rows.Next() {
		var id string
		must(t, rows.Scan(&id))
		entries[id]++
	}
	must(t, rows.Err())
	return entries
}

func (d database) exec(t *testing.T, statement string) {
	_, err := d.ExecContext(t.Context(), statement)
	must(t, err)
}
