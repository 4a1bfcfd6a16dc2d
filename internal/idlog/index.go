package idlog

import (
	"hash/maphash"
	"math/bits"
)

// A bucket fills one cache line. An id lives in its home bucket or, if that was
// full, in the first one after it that was not.
type bucket struct {
	tags [slots]byte // a few hash bits of each entry; 0 where there is none
	used uint32
	pos  [slots]uint32
}

const (
	slots = 12

	// Past this many slots a bucket, on average, probes get long.
	maxLoad = 10

	// An index of up to this many buckets is kept for reuse.
	smallIndex = 4
)

// tag avoids 1 as well as 0, which matches could mistake for each other.
func tag(hash uint64) byte { return max(byte(hash>>8), 2) }

func (l *Log) home(hash uint64) uint { return uint(hash >> 32 * uint64(len(l.index)) >> 32) }

func (l *Log) next(i uint) uint {
	if i++; i == uint(len(l.index)) {
		return 0
	}
	return i
}

// matches sets a bit for each slot with the tag, and rarely for another used
// slot: bit 8i for slot i, and bit 8i+1 for slot 8+i.
func (b *bucket) matches(tag byte) uint64 {
	lo := le.Uint64(b.tags[:]) ^ uint64(tag)*ones
	hi := uint64(le.Uint32(b.tags[8:])) ^ uint64(tag)*ones
	return (lo-ones)&^lo>>7&ones | (hi-ones)&^hi>>6&(2*ones)
}

// Find returns the position and state of an entry for k in one of the wanted
// states. The state is 0 if there is none.
func (l *Log) Find(k *Key, want State) (uint32, State) {
	if len(l.index) == 0 {
		return 0, 0
	}
	// Reusing a stale slot keeps an id that comes and goes from piling them up.
	const none = ^uint(0)
	stale := none
	for i := l.home(k.hash); ; i = l.next(i) {
		b := &l.index[i]
		for m := b.matches(tag(k.hash)); m != 0; m &= m - 1 {
			bit := uint(bits.TrailingZeros64(m))
			place := bit>>3 | bit&1<<3
			pos := b.pos[place]
			if !l.Before(pos, l.tail) {
				stale = i<<4 | place
				continue
			}
			e := l.at(pos)
			if e[0]&stateBits == 0 {
				stale = i<<4 | place
			}
			if State(e[0])&want == 0 || e[0]&formBits != k.form {
				continue
			}
			var same bool
			switch k.form {
			case formUUID:
				same = le.Uint64(e[9:]) == k.words[1] && le.Uint64(e[1:]) == k.words[0]
			case formText:
				same = string(e[2:][:e[1]]) == k.text
			default:
				same = [...]uint64{le.Uint64(e[1:]), le.Uint64(e[9:]), le.Uint64(e[17:]), le.Uint64(e[25:])} == k.words
			}
			if same {
				return pos, State(e[0] & stateBits)
			}
		}
		if b.used < slots {
			k.slot = i<<4 | uint(b.used)
			if stale != none {
				k.slot = stale
			}
			return 0, 0
		}
	}
}

// Prefetch starts to load the bucket that Find will read for k.
func (l *Log) Prefetch(k *Key) {
	if len(l.index) > 0 {
		k.slot = uint(l.index[l.home(k.hash)].used) // any use keeps the load; Find overwrites it
	}
}

// fill points a stale slot, or a bucket's next free one, at pos.
func (l *Log) fill(slot uint, hash uint64, pos uint32) {
	b, place := &l.index[slot>>4], uint32(slot&15)
	b.tags[place], b.pos[place] = tag(hash), pos
	if place == b.used {
		b.used++
		l.room--
	}
}

// enter indexes the live entries from pos to the tail. They are hashed a few
// dozen at a time, so that the processor overlaps the reads of their buckets.
func (l *Log) enter(pos uint32) {
	var hashes [64]uint64
	var places [len(hashes)]uint32
	for pos != l.tail {
		n, e := 0, l.at(pos)
		for n < len(hashes) && pos != l.tail && e[0] != formPadding {
			size := 17
			if e[0] == byte(Done)|formUUID { // the usual entry, without the calls
				hashes[n], places[n] = mix(le.Uint64(e[1:]), le.Uint64(e[9:])), pos
				n++
			} else if size = sizeOf(e); e[0]&stateBits != 0 {
				hashes[n], places[n] = hash(e), pos
				n++
			}
			pos, e = pos+uint32(size), e[size:]
		}
		if pos != l.tail && e[0] == formPadding {
			pos += chunkSize - pos%chunkSize
		}
		for j, h := range hashes[:n] {
			i := l.home(h)
			for l.index[i].used >= slots {
				i = l.next(i)
			}
			b := &l.index[i]
			b.tags[b.used], b.pos[b.used] = tag(h), places[j]
			b.used++
		}
		l.room -= uint32(n)
	}
}

// hash is Key.hash, from an entry.
func hash(e []byte) uint64 {
	switch e[0] & formBits {
	case formUUID:
		return mix(le.Uint64(e[1:]), le.Uint64(e[9:]))
	case formText:
		return maphash.Bytes(seed, e[2:][:e[1]])
	}
	return mixWide(le.Uint64(e[1:]), le.Uint64(e[9:]), le.Uint64(e[17:]), le.Uint64(e[25:]))
}

// bucketsNeeded leaves room to grow: fourfold while that costs little, then
// 1.8-fold, which keeps the index under 12 bytes an id.
func (l *Log) bucketsNeeded() int {
	n := int(l.live)
	return max(1, min(4*n/maxLoad, 128), n*18/(10*maxLoad))
}

// reindex makes the index anew, in place if its size is still about right.
func (l *Log) reindex() {
	if n := l.bucketsNeeded(); 8*len(l.index) < 7*n || len(l.index) > max(2*n, smallIndex) {
		l.index = make([]bucket, n)
	}
	clear(l.index) // a new one too: a fresh page that is read before it is written faults twice
	l.room, l.indexed = uint32(len(l.index)*maxLoad), l.head
	l.enter(l.head)
}
