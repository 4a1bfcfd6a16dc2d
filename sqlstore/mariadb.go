package sqlstore

// mariaDB is what the dialect MySQL becomes on a MariaDB server.
var mariaDB = dialect{
	schema: mysqlSchema,
	quote:  "`",
	bytes:  "X'%x'",
	words:  append([]string{"{no wait}", "SET STATEMENT innodb_lock_wait_timeout = 0 FOR"}, mysqlWords...),

	home:     mysqlHome,
	settings: mysqlSettings,

	// Assignments may go from left to right, so each column is set after its last use.
	claim: func(s *Store, rs []*request, lease int64) statement {
		const ours = isOpen + " AND (held_until = 0 OR token = VALUES(token))"
		return stmt("{no wait} INSERT").then(s.intoOpen(rs, lease)).then(stmt(`ON DUPLICATE KEY UPDATE
  tally = IF(` + released + `, ` + liveTally + ` + VALUES(tally), tally),
  token = IF(` + released + `, VALUES(token), token),
  purge_at = IF(` + ours + `, VALUES(purge_at), purge_at),
  held_until = IF(` + ours + `, VALUES(held_until), held_until)
RETURNING ` + readColumns))
	},
	record: mysqlRecord,
	commit: func(s *Store, rs []*request) statement { return s.markDone(rs).then(stmt("AND @@in_transaction")) },

	standing:     mysqlStanding,
	commitChecks: true,
	errorsAbort:  true,

	keepLastError:  mysqlKeepLastError,
	raiseLastError: mysqlRaiseLastError,

	hangUp: mysqlHangUp,
}
