// Package idlog keeps ids in the order of their arrival and finds them by
// hash, in memory that holds no pointers for the collector to follow.
//
// An entry is a header byte (state, form, whether a value follows), the id in
// its form, and perhaps a length byte and a value. Entries are appended to
// chunks and never straddle two. A position is an entry's offset in the endless
// log, modulo 2³², so positions are compared only by their distance from the head.
//
// Nothing is removed from the index. A slot is stale once its entry is dead or
// behind the head; when the index fills, it is made anew from the log.
package idlog

import "slices"

// State is what an entry says of its id.
type State byte

// The states are bits, so that Find can look for either.
const (
	Running State = 1 << 6
	Done    State = 1 << 7
)

const (
	stateBits = byte(Running | Done) // neither is set in a dead entry
	valueBit  = 1 << 3
	formBits  = 7

	// A larger chunk would leave more unused at the end of each log.
	chunkSize = 16 << 10

	// A log of up to this many bytes is not worth freeing or compacting.
	smallLog = 512

	// MaxBytes is the most that the live entries may take. With as much again in
	// dead ones, and as much in stale slots, no two positions in use are equal.
	MaxBytes = 1 << 30
)

// A Log is not safe for concurrent use. The zero value is empty.
type Log struct {
	// Changed by every Add, so first: they share a cache line with the caller's lock.
	tail  uint32
	bytes uint32 // of live entries
	live  uint32 // entries
	room  uint32 // slots that may be filled before the index is made anew

	head    uint32
	indexed uint32   // the head when the index was made
	chunks  [][]byte // the first holds the head; a lone one may be short
	index   []bucket
}

// End returns the position after the last entry.
func (l *Log) End() uint32 { return l.tail }

// Bytes returns the size of the live entries.
func (l *Log) Bytes() int { return int(l.bytes) }

// Before reports whether position a comes before b.
func (l *Log) Before(a, b uint32) bool { return a-l.head < b-l.head }

func (l *Log) chunk(pos uint32) int { return int((pos - l.head&^(chunkSize-1)) / chunkSize) }

// at returns the rest of the chunk from pos.
func (l *Log) at(pos uint32) []byte { return l.chunks[l.chunk(pos)][pos%chunkSize:] }

// idEnd returns where the id ends in the entry that e starts with.
func idEnd(e []byte) int {
	switch e[0] & formBits {
	case formUUID:
		return 17
	case formText:
		return 2 + int(e[1])
	}
	return 33
}

func sizeOf(e []byte) int {
	n := idEnd(e)
	if e[0]&valueBit != 0 {
		n += 1 + int(e[n])
	}
	return n
}

// Value returns the value of the entry at pos, valid until the log changes.
func (l *Log) Value(pos uint32) []byte {
	e := l.at(pos)
	if e[0]&valueBit == 0 {
		return nil
	}
	n := idEnd(e)
	return e[n+1:][:e[n]]
}

// Add appends an entry and returns its position. It must follow a Find of k
// that failed, with no Add between. The value has at most 255 bytes.
func (l *Log) Add(k *Key, s State, value string) uint32 {
	n := 33
	switch k.form {
	case formUUID:
		n = 17
	case formText:
		n = 2 + len(k.text)
	}
	header, total := byte(s)|k.form, n
	if value != "" {
		header, total = header|valueBit, n+1+len(value)
	}
	pos, e := l.extend(total)
	e[0] = header
	if k.form == formText {
		e[1] = byte(copy(e[2:], k.text))
	} else {
		le.PutUint64(e[1:], k.words[0])
		le.PutUint64(e[9:], k.words[1])
		if k.form != formUUID {
			le.PutUint64(e[17:], k.words[2])
			le.PutUint64(e[25:], k.words[3])
		}
	}
	if value != "" {
		e[n] = byte(copy(e[n+1:], value))
	}
	if l.room == 0 {
		l.reindex()
	} else {
		l.fill(k.slot, k.hash, pos)
	}
	return pos
}

// extend makes room for a live entry of n bytes at the tail.
func (l *Log) extend(n int) (pos uint32, e []byte) {
	if len(l.chunks) > 0 {
		e = l.at(l.tail)
	}
	if n >= len(e) { // a byte is always left over, to read as padding
		l.grow(n)
		e = l.at(l.tail)
	}
	pos = l.tail
	l.tail += uint32(n)
	l.bytes += uint32(n)
	l.live++
	return pos, e
}

func (l *Log) grow(n int) {
	need := int(l.tail%chunkSize) + n + 1
	switch {
	case len(l.chunks) == 0:
		l.chunks = [][]byte{make([]byte, min(max(need, 64), chunkSize))}
	case need <= chunkSize:
		longer := make([]byte, min(max(need, 8*len(l.chunks[0])), chunkSize))
		copy(longer, l.chunks[0])
		l.chunks[0] = longer
	default:
		l.at(l.tail)[0] = formPadding
		if l.tail += chunkSize - l.tail%chunkSize; l.chunk(l.tail) == len(l.chunks) {
			// A long log takes several at once, to give the collector fewer objects.
			slab := make([]byte, (1+len(l.chunks)/16)*chunkSize)
			l.chunks = slices.AppendSeq(l.chunks, slices.Chunk(slab, chunkSize))
		}
	}
}

// Finish turns the running entry at pos into a done one.
func (l *Log) Finish(pos uint32) { l.at(pos)[0] ^= stateBits }

// Kill ends the live entry at pos. Its space is reclaimed later.
func (l *Log) Kill(pos uint32) {
	e := l.at(pos)
	e[0] &^= stateBits
	l.bytes -= uint32(sizeOf(e))
	l.live--
}

// entries yields the live entries between two positions.
func (l *Log) entries(from, to uint32) func(func([]byte) bool) {
	return func(yield func([]byte) bool) {
		var rest []byte
		for pos := from; pos != to; {
			if len(rest) == 0 {
				rest = l.at(pos)
			}
			if rest[0] == formPadding {
				pos, rest = pos+chunkSize-pos%chunkSize, nil
				continue
			}
			n := sizeOf(rest)
			if rest[0]&stateBits != 0 && !yield(rest[:n]) {
				return
			}
			pos, rest = pos+uint32(n), rest[n:]
		}
	}
}

// DropBefore removes the done entries before end and moves the running ones
// to the tail.
func (l *Log) DropBefore(end uint32) {
	var running [][]byte
	for e := range l.entries(l.head, end) {
		l.bytes -= uint32(len(e))
		l.live--
		if State(e[0])&Running != 0 {
			running = append(running, e)
		}
	}
	l.chunks = slices.Delete(l.chunks, 0, l.chunk(end))
	l.head = end
	moved := l.tail
	for _, e := range running {
		l.clone(e)
	}
	if int(l.room) < len(running) || l.head-l.indexed > MaxBytes/2 || len(l.index) > 4*l.bucketsNeeded() {
		l.reindex()
	} else {
		l.enter(moved)
	}
}

func (l *Log) clone(e []byte) {
	_, dst := l.extend(len(e))
	copy(dst, e)
}

// Wasteful reports whether Compact is due: the log is empty or mostly dead.
func (l *Log) Wasteful() bool {
	return l.live == 0 || l.tail-l.head&^(chunkSize-1) > 2*l.bytes+smallLog
}

// Compact gives back the space of dead entries. The live ones keep their order
// but not their positions. It keeps the marks, ascending positions, up to date.
func (l *Log) Compact(marks []*uint32) {
	start := l.tail &^ (chunkSize - 1)
	old := *l
	*l = Log{head: start, tail: start}
	if old.live == 0 {
		if len(old.chunks) == 1 && len(old.chunks[0]) <= smallLog && len(old.index) <= smallIndex {
			l.chunks, l.index = old.chunks, old.index
			l.reindex()
		}
		return
	}
	l.grow(int(old.bytes) + smallLog)
	from := old.head
	copyTo := func(to uint32) {
		for e := range old.entries(from, to) {
			l.clone(e)
		}
		from = to
	}
	for _, mark := range marks {
		copyTo(*mark)
		*mark = l.tail
	}
	copyTo(old.tail)
	l.index = old.index
	l.reindex()
}
