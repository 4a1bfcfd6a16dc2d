package sqlstore

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"net"
	"reflect"
)

// A connection that a firewall has dropped must leave its pool, or a full pool stays
// useless. Two drivers need help with that, and this module imports neither.

// watch closes conn if ctx ends before stop is called. lib/pq would only ask the server
// to cancel, and go on reading. It allows a Close from another goroutine.
func watch(ctx context.Context, conn *sql.Conn) (stop func()) {
	var session driver.Conn
	_ = conn.Raw(func(raw any) error {
		if reflect.TypeOf(raw).String() == "*pq.conn" {
			session = raw.(driver.Conn)
		}
		return nil
	})
	if session == nil {
		return func() {}
	}
	inTime := context.AfterFunc(ctx, func() { _ = session.Close() })
	return func() {
		if !inTime() {
			discard(conn)
		}
	}
}

// discard closes conn for good. A pgxpool would take a live one back, and keep the
// place of an interrupted one for 15 seconds, while pgx waits for the server's goodbye.
func discard(conn *sql.Conn) {
	_ = conn.Raw(func(raw any) error {
		if session := pgxSession(raw); session != nil {
			_ = session.Close(context.Background())
			_ = session.Conn().Close()
		}
		return driver.ErrBadConn
	})
}

type pgConn interface {
	Close(context.Context) error
	Conn() net.Conn
}

// pgxSession returns raw.Conn().PgConn(), or nil for another driver.
func pgxSession(raw any) pgConn {
	conn := reflect.ValueOf(raw).MethodByName("Conn")
	if !conn.IsValid() || conn.Type().String() != "func() *pgx.Conn" {
		return nil
	}
	session, _ := conn.Call(nil)[0].MethodByName("PgConn").Call(nil)[0].Interface().(pgConn)
	return session
}
