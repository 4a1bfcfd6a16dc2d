CREATE TABLE orders (
    id    text   NOT NULL,
    cents bigint NOT NULL CHECK (cents > 0)
);

CREATE TABLE parked_records (
    topic           text        NOT NULL,
    kafka_partition integer     NOT NULL,
    kafka_offset    bigint      NOT NULL,
    produced_ms     bigint      NOT NULL,
    key             bytea,
    value           bytea,
    headers         json,
    error           text        NOT NULL,
    parked_at       timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (topic, kafka_partition, kafka_offset, produced_ms)
);
