package sqlstore

import "slices"

var mysqlSchema = []string{`CREATE TABLE IF NOT EXISTS {table} (
  id          VARBINARY(129) NOT NULL,
  namespace   VARBINARY(128) NOT NULL,
  format      SMALLINT       NOT NULL,
  state       VARBINARY(8)   NOT NULL,
  token       BIGINT         NOT NULL,
  tally       BIGINT         NOT NULL,
  fingerprint VARBINARY(129),
  held_until  BIGINT         NOT NULL,
  purge_at    BIGINT         NOT NULL,
  PRIMARY KEY (id, namespace),
  KEY {index} (purge_at)
) ENGINE = InnoDB`}

var mysqlWords = []string{
	"{now}", "(TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6)) DIV 1000)",
	"{int}", "",
	// A scan, which the planner prefers on a small table, locks every row.
	"{by key}", "FORCE INDEX (PRIMARY)",
	"{skip locked}", "FOR UPDATE SKIP LOCKED",
	"{delete}", "DELETE {table}",
	"{and no wait}", "",
	"{max}", "GREATEST",
	"{insert if new}", "INSERT IGNORE",
}

// After a deadlock or DDL the session is in autocommit, where a savepoint does not last.
var mysqlStanding = []string{"SAVEPOINT idempotency", "RELEASE SAVEPOINT idempotency"}

// With no error to read, the first raises one, so the second never leaves an old value.
var mysqlKeepLastError = slices.Repeat([]string{"GET DIAGNOSTICS CONDITION 1 @idempotency_error = MYSQL_ERRNO"}, 2)

const mysqlRaiseLastError = "SIGNAL SQLSTATE '45000' SET MYSQL_ERRNO = @idempotency_error"

var mysql = dialect{
	schema: mysqlSchema,
	quote:  "`",
	bytes:  "X'%x'",
	words:  append([]string{"{no wait}", ""}, mysqlWords...),

	home:     mysqlHome,
	settings: mysqlSettings,
	variant:  "SELECT 'MariaDB' FROM DUAL WHERE VERSION() LIKE '%MariaDB%'",
	next:     &mariaDB,

	record: mysqlRecord,
	commit: (*Store).markDone,

	standing:    mysqlStanding,
	errorsAbort: true,

	keepLastError:  mysqlKeepLastError,
	raiseLastError: mysqlRaiseLastError,

	lockProbe: "FOR UPDATE NOWAIT",
	hangUp:    mysqlHangUp,
}

const (
	mysqlHome   = "SELECT DATABASE()"
	mysqlHangUp = "KILL CONNECTION_ID()"

	// With any of these, records never commit, read as done before they commit, or end the session.
	mysqlSettings = `SHOW VARIABLES WHERE Variable_name = 'autocommit' AND Value = 'OFF'
  OR Variable_name = 'completion_type' AND Value <> 'NO_CHAIN'
  OR Variable_name IN ('transaction_isolation', 'tx_isolation') AND Value = 'READ-UNCOMMITTED'`
)

func mysqlRecord(s *Store, rs []*request) statement {
	return stmt("{no wait} INSERT").then(s.intoDone(rs)).then(stmt("ON DUPLICATE KEY UPDATE " + nowDone +
		", fingerprint = VALUES(fingerprint), held_until = VALUES(held_until), purge_at = GREATEST(purge_at, VALUES(purge_at))"))
}
