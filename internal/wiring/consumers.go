package wiring

import (
	"fmt"
	"hash/maphash"
	"reflect"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"weak"
)

// A Consumer is a named handler on one store. It notices when it is about to skip
// an id that another handled. Its methods do nothing if it is nil.
type Consumer struct {
	name   string
	number uint64 // in its group, from 1
	group  *group
	clash  atomic.Pointer[error]
}

// A group is the consumers that were wrapped in one way on one store.
type group struct {
	consumers []*Consumer            // guarded by mu
	runs      atomic.Pointer[runLog] // nil while there is one consumer
}

type groupKey struct {
	store   any // the value, or a weak pointer if it is a pointer
	typ     reflect.Type
	wrapper string
}

var (
	mu     sync.Mutex
	groups = map[groupKey]weak.Pointer[group]{}
)

// The compiler numbers literals: "outer.func1", or "outer.func1.inlined.2" inside another.
var anonymous = regexp.MustCompile(`\.(func)?\d+$|^reflect\.`)

// Register returns the consumer that handler is on store, which wrapper wraps. It
// returns nil if the handler has no name or the store no identity.
func Register(store any, wrapper string, handler any) *Consumer {
	name := strings.TrimSuffix(runtime.FuncForPC(reflect.ValueOf(handler).Pointer()).Name(), "-fm")
	if anonymous.MatchString(name) {
		return nil
	}
	mu.Lock()
	defer mu.Unlock()
	g := groupOf(store, wrapper)
	if g == nil {
		return nil
	}
	if i := slices.IndexFunc(g.consumers, func(c *Consumer) bool { return c.name == name }); i >= 0 {
		return g.consumers[i]
	}
	c := &Consumer{name: name, number: uint64(len(g.consumers) + 1), group: g}
	if g.consumers = append(g.consumers, c); c.number == 2 {
		g.runs.Store(new(runLog))
	}
	return c
}

// groupOf keeps no store alive that is a pointer, and its group for as long as it
// lives. The group of any other store lasts as long as its wrapped handlers.
func groupOf(store any, wrapper string) *group {
	v := reflect.ValueOf(store)
	key := groupKey{store, v.Type(), wrapper}
	var address *byte
	if v.Kind() == reflect.Pointer || v.Kind() == reflect.Map {
		address = (*byte)(v.UnsafePointer())
		key.store = weak.Make(address)
	} else if !v.Comparable() {
		return nil
	}
	g := groups[key].Value()
	if g == nil {
		g = new(group)
		groups[key] = weak.Make(g)
		runtime.AddCleanup(g, forget, key)
		if address != nil {
			runtime.AddCleanup(address, func(*group) {}, g)
		}
	}
	return g
}

func forget(key groupKey) {
	mu.Lock()
	defer mu.Unlock()
	if groups[key].Value() == nil {
		delete(groups, key)
	}
}

// Alone reports whether there is no other consumer to look out for.
func (c *Consumer) Alone() bool { return c == nil || c.group.runs.Load() == nil }

// Running notes that c handles id. It comes before the run, since another may see
// the record as soon as that ends.
func (c *Consumer) Running(id string) {
	if !c.Alone() {
		c.group.runs.Load().set(id, c.number)
	}
}

// Failed takes Running back.
func (c *Consumer) Failed(id string) {
	if !c.Alone() {
		c.group.runs.Load().set(id, 0)
	}
}

// MaySkip returns an error if another consumer handled id, or once handled
// anything that c was about to skip, or the other way round.
func (c *Consumer) MaySkip(id string) error {
	if c.Alone() {
		return nil
	}
	if number := c.group.runs.Load().get(id); number != 0 && number != c.number && c.clash.Load() == nil {
		mu.Lock()
		other := c.group.consumers[number-1]
		mu.Unlock()
		err := fmt.Errorf("idempotency: %s and %s get the same messages and share a store, so one would skip what only the other has handled; "+
			"if they are two consumers, give each its own store or namespace; if they are one, put a function literal around each", other.name, c.name)
		c.clash.Store(&err)
		other.clash.CompareAndSwap(nil, &err)
	}
	if err := c.clash.Load(); err != nil {
		return *err
	}
	return nil
}

// A runLog says who ran some of the ids. A slot has the top of an id's hash and a
// consumer's number. Half of each bucket keeps the first ids, where a consumer that
// lags far behind starts, and half recent ones.
type runLog [1024][8]atomic.Uint64

const numberMask = 1<<10 - 1 // the bits that choose the bucket

var seed = maphash.MakeSeed()

// find returns the id's slot and content, or a slot that it may have and 0.
func (l *runLog) find(hash uint64) (*atomic.Uint64, uint64) {
	bucket := &l[hash&numberMask]
	spare := &bucket[4+hash>>62]
	for i := range bucket {
		switch content := bucket[i].Load(); {
		case content&^numberMask == hash&^numberMask:
			return &bucket[i], content
		case content == 0:
			return &bucket[i], 0
		}
	}
	return spare, 0
}

func (l *runLog) get(id string) uint64 {
	_, content := l.find(maphash.String(seed, id))
	return content & numberMask
}

func (l *runLog) set(id string, number uint64) {
	if hash := maphash.String(seed, id); number <= numberMask {
		slot, _ := l.find(hash)
		slot.Store(hash&^numberMask | number)
	}
}
