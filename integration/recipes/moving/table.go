package moving

import (
	"context"
	"database/sql"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/sqlstore"
)

// The statements that add an id to the hand-made table, unless it is there.
const (
	PostgresInsert = "INSERT INTO processed_messages (id) VALUES ($1) ON CONFLICT DO NOTHING"
	MySQLInsert    = "INSERT IGNORE INTO processed_messages (id) VALUES (?)"
)

// BridgeTable keeps the old insert in the guard's transaction. The table's primary
// key then decides between this worker and one that knows nothing of the guard.
func BridgeTable(guard Guard, insert string, oldKey func(Message) string, handle TxHandler) Handler {
	return sqlstore.WrapTx(guard, func(ctx context.Context, tx *sql.Tx, m Message) error {
		if id := oldKey(m); id != "" {
			result, err := tx.ExecContext(ctx, insert, id)
			if err != nil {
				return err
			}
			if n, err := result.RowsAffected(); err != nil || n == 0 {
				return err
			}
		}
		return handle(ctx, tx, m)
	})
}

// ImportTable records the ids of the hand-made table as done.
func ImportTable(ctx context.Context, db *sql.DB, store idempotency.Claimer) error {
	rows, err := db.QueryContext(ctx, "SELECT id FROM processed_messages")
	if err != nil {
		return err
	}
	defer rows.Close()
	var ids []string
	for rows.Next() {
		var id string
		if err := rows.Scan(&id); err != nil {
			return err
		}
		ids = append(ids, id)
	}
	if err := rows.Err(); err != nil {
		return err
	}
	return Import(ctx, store, ids)
}
