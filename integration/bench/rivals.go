package main

import (
	"context"
	"hash/maphash"
	"sync"
	"time"

	"github.com/ThreeDotsLabs/watermill/message/router/middleware"
	"github.com/VictoriaMetrics/fastcache"
	"github.com/hashicorp/golang-lru/v2/expirable"
	"github.com/maypok86/otter/v2"
	"github.com/puzpuzpuz/xsync/v4"
)

// A filter puts a fresh in-memory record before a handler.
type filter struct {
	name string
	wrap func(h handler) handler
}

// checkRunRecord is the usual wrapper. It holds no concurrent copy back.
func checkRunRecord(seen func(string) bool, record func(string), h handler) handler {
	return func(ctx context.Context, m envelope) error {
		if seen(m.Meta.ID) {
			return nil
		}
		if err := h(ctx, m); err != nil {
			return err
		}
		record(m.Meta.ID)
		return nil
	}
}

type lockedMap struct {
	mu  sync.Mutex
	ids map[string]struct{}
	_   [48]byte
}

func (m *lockedMap) seen(id string) bool {
	m.mu.Lock()
	_, ok := m.ids[id]
	m.mu.Unlock()
	return ok
}

func (m *lockedMap) record(id string) {
	m.mu.Lock()
	if m.ids == nil {
		m.ids = map[string]struct{}{}
	}
	m.ids[id] = struct{}{}
	m.mu.Unlock()
}

const day = 24 * time.Hour

// room is the default capacity of our own store.
const room = 10 * million

var filters = []filter{
	{"locked map", func(h handler) handler {
		m := new(lockedMap)
		return checkRunRecord(m.seen, m.record, h)
	}},
	{"striped maps", func(h handler) handler {
		seed, maps := maphash.MakeSeed(), new([64]lockedMap)
		return checkRunRecord(
			func(id string) bool { return maps[maphash.String(seed, id)%64].seen(id) },
			func(id string) { maps[maphash.String(seed, id)%64].record(id) }, h)
	}},
	{"sync.Map", func(h handler) handler {
		var m sync.Map
		return checkRunRecord(func(id string) bool { _, ok := m.Load(id); return ok }, func(id string) { m.Store(id, struct{}{}) }, h)
	}},
	{"xsync", func(h handler) handler {
		m := xsync.NewMap[string, struct{}]()
		return checkRunRecord(func(id string) bool { _, ok := m.Load(id); return ok }, func(id string) { m.Store(id, struct{}{}) }, h)
	}},
	{"otter", func(h handler) handler {
		c := otter.Must(&otter.Options[string, struct{}]{MaximumSize: room, ExpiryCalculator: otter.ExpiryWriting[string, struct{}](day)})
		return checkRunRecord(func(id string) bool { _, ok := c.GetIfPresent(id); return ok }, func(id string) { c.Set(id, struct{}{}) }, h)
	}},
	{"fastcache", func(h handler) handler {
		c := fastcache.New(room * (36 + 4)) // a UUID and its header
		return checkRunRecord(func(id string) bool { return c.Has([]byte(id)) }, func(id string) { c.Set([]byte(id), nil) }, h)
	}},
	{"golang-lru", func(h handler) handler {
		c := expirable.NewLRU[string, struct{}](room, nil, day)
		return checkRunRecord(c.Contains, func(id string) { c.Add(id, struct{}{}) }, h)
	}},
	{"Watermill", func(h handler) handler {
		keys := must(middleware.NewMapExpiringKeyRepository(day)) // its check is also its record
		return checkRunRecord(func(id string) bool { return must(keys.IsDuplicate(context.Background(), id)) }, func(string) {}, h)
	}},
}
