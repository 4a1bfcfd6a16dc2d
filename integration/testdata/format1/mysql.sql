CREATE TABLE IF NOT EXISTS `idempotency_keys` (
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
  KEY `idempotency_keys_purge_at` (purge_at)
) ENGINE = InnoDB;
INSERT INTO idempotency_keys (id, namespace, format, state, token, tally, fingerprint, held_until, purge_at) VALUES
  (X'646f6e65', 'stored', 1, 'done', 0, 0, X'', 4102444800000, 4102444800000),
  (X'7072696e746564', 'stored', 1, 'done', 0, 0, X'7600ff', 4102444800000, 4102444800000),
  (X'78787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878aa20c23e3201834050679e1d88941b9a6fed0557c9a705cb2c315e2e63fd486d', 'stored', 1, 'done', 0, 0, X'', 4102444800000, 4102444800000),
  (X'6661696c6564', 'stored', 1, 'open', 0, 2000, NULL, 0, 4102444800000),
  (X'72756e6e696e67', 'stored', 1, 'open', 7, 1000, NULL, 4102444800000, 4102444800000),
  (X'6c6170736564', 'stored', 1, 'open', 7, 1000, NULL, 1, 4102444800000);
