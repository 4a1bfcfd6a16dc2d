package idtable

import "math/bits"

// A table is an open-addressed hash table, in groups of seven slots. An entry is
// in its home group or, if that was full, in the first after it that was not.
type table struct {
	// A byte of each slot's hash, or 0 if it is free. The top byte has a bit, chosen
	// by hash, for the entries that spilled past the group.
	tags    []uint64
	ranks   [][8]Rank // 0 if the slot is free, or its entry is in the queue
	entries [][slots]entry
	arena   *arena

	old    *table // one that is being emptied into this one
	moved  int32  // groups of old that are empty by now
	spills int32  // bits set; only a new table is rid of those that are stale
}

// An entry is a Key's hash and one more word: the rest of a UUID that has no
// value, or else a ref.
type entry struct{ hash, word uint64 }

// inArena is added to the rank of an entry whose word is a ref.
const inArena Rank = 128

const (
	slots   = 7
	maxLoad = 6 // entries a group, on average; past that, probes get long

	highs = 0x0080808080808080 // the high bit of each slot's byte
)

func newTable(groups int, a *arena) table {
	t := table{tags: make([]uint64, groups), ranks: make([][8]Rank, groups), entries: make([][slots]entry, groups), arena: a}
	clear(t.tags) // a fresh page that is read before it is written faults twice
	return t
}

// From the top, where it is best, a hash has 6 bits for the caller's choice of set,
// 22 for the home group, 8 for the tag and 3 for the spill bit.

// Stripe returns a number below 64 that is independent of an id's place in a set.
func Stripe(hash uint64) uint64 { return hash >> 58 }

func tag(hash uint64) uint64      { return max(hash>>28&0xff, 2) } // matches could mistake 1 for 0
func spillBit(hash uint64) uint64 { return 1 << (56 | hash>>25&7) }

func (t *table) home(hash uint64) uint {
	return uint(uint64(uint32(hash>>26)) * uint64(len(t.tags)) >> 32)
}

func (t *table) next(group uint) uint {
	if group++; group == uint(len(t.tags)) {
		return 0
	}
	return group
}

// matches sets the high bit of each slot with the tag, and rarely of a later used one.
func matches(tags, tag uint64) uint64 {
	x := tags ^ tag*ones
	return (x - ones) &^ x & highs
}

// first returns the first slot of some matches.
func first(matches uint64) uint { return uint(bits.TrailingZeros64(matches)) >> 3 }

func full(tags uint64) bool { return matches(tags, 0) == 0 }

// spill returns the first group with room after an entry's full home, and marks
// those that it passes.
func (t *table) spill(group uint, hash uint64) uint {
	for ; full(t.tags[group]); group = t.next(group) {
		if t.tags[group]&spillBit(hash) == 0 {
			t.tags[group] |= spillBit(hash)
			t.spills++
		}
	}
	return group
}

// reserve tags the first free slot of a group, and returns it.
func reserve(tags *uint64, hash uint64) uint {
	free := matches(*tags, 0)
	*tags |= free & -free >> 7 * tag(hash)
	return first(free)
}

// free empties a slot.
func (t *table) free(group, slot uint) {
	if t.ranks[group][slot]&inArena != 0 {
		t.arena.release(ref(t.entries[group][slot].word))
	}
	t.ranks[group][slot] = 0
	t.tags[group] &^= 0xff << (slot * 8)
}

// take moves in the entries of old's next n groups. Homes are in the same order in
// any table, so this goes through memory from end to end.
func (t *table) take(n int) {
	old, from := t.old, int(t.moved)
	end := from + min(n, len(old.tags)-from)
	for ; from < end; from++ {
		tags, ranks, entries := &old.tags[from], &old.ranks[from], &old.entries[from]
		for used := ^matches(*tags, 0) & highs; used != 0; used &= used - 1 {
			e, r := entries[first(used)], ranks[first(used)]
			if t.arena != old.arena && r&inArena != 0 {
				e.word = uint64(t.arena.clone(old.arena, ref(e.word)))
			}
			g := t.home(e.hash)
			if full(t.tags[g]) {
				g = t.spill(g, e.hash)
			}
			slot := reserve(&t.tags[g], e.hash)
			t.entries[g][slot], t.ranks[g][slot] = e, r
		}
		*tags, *ranks = *tags&(0xff<<56), [8]Rank{}
	}
	if t.moved = int32(end); end == len(old.tags) {
		t.old = nil
	}
}

// lower takes n off each rank above a bound. If asked, it removes the other done
// entries, and counts them. It works on a group's seven ranks at once.
func (t *table) lower(above, n Rank, removeRest bool) (removed int) {
	var removing uint64
	if removeRest {
		removing = highs
	}
	tags, ranks := t.tags, t.ranks[:len(t.tags)]
	for g := range tags {
		all := le.Uint64(ranks[g][:])
		higher := (all&^highs + uint64(MaxRank-above)*ones) & highs
		gone := (all&^highs + uint64(MaxRank-Running)*ones) & removing &^ higher
		for refs := gone & all; refs != 0; refs &= refs - 1 {
			t.arena.release(ref(t.entries[g][first(refs)].word))
		}
		gone >>= 7
		removed += int(gone * ones >> 56)
		le.PutUint64(ranks[g][:], all&^(gone*0xff)-higher>>7*uint64(n))
		tags[g] &^= gone * 0xff
	}
	return removed
}
