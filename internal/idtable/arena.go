package idtable

import "slices"

// An arena holds what does not fit in an entry: the rest of an id, then its value.
// Records are appended to a chunk, which is freed when they are all dead. As ids
// mostly leave in the order of their arrival, that is soon.
type arena struct {
	chunks []chunk // some may be unused
	open   int     // the one being filled
	live   int     // bytes in live records
	size   int     // and in chunks
}

type chunk struct {
	bytes []byte
	live  int
}

// A ref has, from the top: 28 bits of chunk, 20 of offset, the id's form, and the
// length of its value.
type ref uint64

const (
	minChunk = 256
	maxChunk = 1 << 20

	// So many bytes are written to in advance, to wait for their memory only once.
	ahead = 1024
)

func (r ref) chunk() int     { return int(r >> 36) }
func (r ref) offset() int    { return int(r >> 16 & (maxChunk - 1)) }
func (r ref) form() uint8    { return uint8(r >> 8) }
func (r ref) valueSize() int { return int(uint8(r)) }

// size is never 0, so that every record keeps its chunk.
func (r ref) size() int { return max(restSize(r.form())+r.valueSize(), 1) }

func (a *arena) at(r ref) []byte { return a.chunks[r.chunk()].bytes[r.offset():] }

func (a *arena) value(r ref) []byte { return a.at(r)[restSize(r.form()):][:r.valueSize()] }

func (a *arena) holds(r ref, k *Key) bool {
	rest := k.rest()
	return r.form() == k.form && string(a.at(r)[:len(rest)]) == rest
}

func (a *arena) add(k *Key, value string) ref {
	r, record := a.extend(ref(k.form)<<8 | ref(len(value)))
	if n := copy(record, k.rest()); value != "" {
		copy(record[n:], value)
	}
	return r
}

func (a *arena) clone(from *arena, old ref) ref {
	r, record := a.extend(old & 0xffff)
	copy(record, from.at(old))
	return r
}

// extend makes a record for a ref that has no place yet.
func (a *arena) extend(r ref) (ref, []byte) {
	n := r.size()
	if a.chunks == nil || cap(a.chunks[a.open].bytes)-len(a.chunks[a.open].bytes) < n {
		a.grow(n)
	}
	c := &a.chunks[a.open]
	offset := len(c.bytes)
	c.bytes = c.bytes[:offset+n]
	if offset/ahead != len(c.bytes)/ahead {
		clear(c.bytes[offset:min(offset+ahead, cap(c.bytes))])
	}
	c.live += n
	a.live += n
	return r | ref(a.open)<<36 | ref(offset)<<16, c.bytes[offset:]
}

// grow opens a chunk that leaves little unused, yet keeps their number small.
func (a *arena) grow(n int) {
	size := min(max(n, minChunk, min(a.live, 8<<10), a.live/16), maxChunk)
	if a.open = slices.IndexFunc(a.chunks, func(c chunk) bool { return c.live == 0 }); a.open < 0 {
		a.open, a.chunks = len(a.chunks), append(a.chunks, chunk{})
	}
	c := &a.chunks[a.open]
	a.size -= cap(c.bytes)
	c.bytes = slices.Grow([]byte(nil), size) // with all the room that the allocator gives
	a.size += cap(c.bytes)
}

func (a *arena) release(r ref) {
	c := &a.chunks[r.chunk()]
	a.live -= r.size()
	if c.live -= r.size(); c.live > 0 {
		return
	}
	// The open chunk is kept, or each of a run of failing messages could take a new one.
	if c.bytes = c.bytes[:0]; r.chunk() != a.open {
		a.size -= cap(c.bytes)
		c.bytes = nil
	}
}
