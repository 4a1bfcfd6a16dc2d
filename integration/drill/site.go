package main

import (
	"context"
	"database/sql"
	"errors"
	"fmt"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/jackc/pgx/v5/stdlib"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
)

const (
	durable  = "ledger"
	poolSize = handlers + 2
)

// A site is one process's connections to a trial's stream and schema, which have its name.
type site struct {
	name string
	js   jetstream.JetStream
	db   database
}

type database struct {
	*sql.DB
	pool *pgxpool.Pool // behind DB, or nil
}

func connect(ctx context.Context, name, natsURL, postgresURL string, onPgx bool) (*site, error) {
	conn, err := nats.Connect(natsURL)
	if err != nil {
		return nil, err
	}
	js, jsErr := jetstream.New(conn)
	db, dbErr := open(ctx, fmt.Sprintf("%s&search_path=%s&idle_in_transaction_session_timeout=%d", postgresURL, name, idleLimit.Milliseconds()), onPgx)
	if err := errors.Join(jsErr, dbErr); err != nil {
		conn.Close()
		return nil, err
	}
	return &site{name, js, db}, nil
}

func open(ctx context.Context, url string, onPgx bool) (database, error) {
	config, err := pgxpool.ParseConfig(url)
	if err != nil {
		return database{}, err
	}
	if !onPgx {
		db := stdlib.OpenDB(*config.ConnConfig)
		db.SetMaxOpenConns(poolSize)
		db.SetMaxIdleConns(poolSize)
		return database{DB: db}, nil
	}
	config.MaxConns = poolSize
	pool, err := pgxpool.NewWithConfig(ctx, config)
	if err != nil {
		return database{}, err
	}
	return database{stdlib.OpenDBFromPool(pool), pool}, nil
}

func (s *site) close() {
	s.js.Conn().Close()
	s.db.Close()
	if s.db.pool != nil {
		s.db.pool.Close()
	}
}
