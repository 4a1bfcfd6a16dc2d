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
	for i := l.home(k.Hash); ; i = l.next(i) {
		b := &l.index[i]
		for m := b.matches(tag(k.Hash)); m != 0; m &= m - 1 {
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
				same = [16]byte(e[1:]) == [16]byte(k.packed[:])
			case formText:
				same = string(e[2:][:e[1]]) == k.text
			default:
				same = [32]byte(e[1:]) == k.packed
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

// fill points a stale slot, or a bucket's next free one, at pos.
func (l *Log) fill(slot uint, hash uint64, pos uint32) {
	b, place := &l.index[slot>>4], uint32(slot&15)
	b.tags[place], b.pos[place] = tag(hash), pos
	if place == b.used {
		b.used++
		l.room--
	}
}

func (l *Log) insert(hash uint64, pos uint32) {
	i := l.home(hash)
	for l.index[i].used == slots {
		i = l.next(i)
	}
	l.fill(i<<4|uint(l.index[i].used), hash, pos)
}

func hash(e []byte) uint64 {
	from, to := idSpan(e)
	return maphash.Bytes(seed, e[from:to])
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
	} else {
		clear(l.index)
	}
	l.room, l.indexed = uint32(len(l.index)*maxLoad), l.head
	for pos, e := range l.entries(l.head, l.tail) {
		l.insert(hash(e), pos)
	}
}
