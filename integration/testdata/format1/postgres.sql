CREATE TABLE IF NOT EXISTS "idempotency_keys" (
  id          bytea    NOT NULL,
  namespace   text     COLLATE "C" NOT NULL,
  format      smallint NOT NULL,
  state       text     NOT NULL,
  token       bigint   NOT NULL,
  tally       bigint   NOT NULL,
  fingerprint bytea,
  held_until  bigint   NOT NULL,
  purge_at    bigint   NOT NULL,
  PRIMARY KEY (id, namespace)
) WITH (fillfactor = 80);
CREATE INDEX IF NOT EXISTS "idempotency_keys_purge_at" ON "idempotency_keys" (purge_at);
INSERT INTO idempotency_keys (id, namespace, format, state, token, tally, fingerprint, held_until, purge_at) VALUES
  ('\x646f6e65', 'stored', 1, 'done', 0, 0, '\x', 4102444800000, 4102444800000),
  ('\x7072696e746564', 'stored', 1, 'done', 0, 0, '\x7600ff', 4102444800000, 4102444800000),
  ('\x78787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878aa20c23e3201834050679e1d88941b9a6fed0557c9a705cb2c315e2e63fd486d', 'stored', 1, 'done', 0, 0, '\x', 4102444800000, 4102444800000),
  ('\x6661696c6564', 'stored', 1, 'open', 0, 2000, NULL, 0, 4102444800000),
  ('\x72756e6e696e67', 'stored', 1, 'open', 7, 1000, NULL, 4102444800000, 4102444800000),
  ('\x6c6170736564', 'stored', 1, 'open', 7, 1000, NULL, 1, 4102444800000);
