package idtable

import "math"

// Sizes of tables, in groups.
const (
	smallTable = 6   // is not worth shrinking
	largeTable = 128 // has a queue

	// A table is replaced by moving this much with each Add or Remove. All at once,
	// it would stall that call, and soon every other that needs the set.
	step = 48
)

// makeRoom lets Add go on with an entry of that stripe.
func (s *Set) makeRoom(stripe uint64) {
	if s.table.tags == nil {
		s.table = newTable(1, new(arena))
	}
	s.flush()
	switch groups := len(s.table.tags); {
	case s.table.old != nil:
	case s.live >= groups*maxLoad && groups <= 32:
		s.replace(6 * groups)
	case s.live >= groups*maxLoad:
		s.replace(rung(s.groupsFor(1.25), stripe))
	case int(s.table.spills) > 3*groups:
		s.replace(max(groups, s.groupsFor(1.25)))
	}
	if s.move(step); s.table.old != nil {
		s.room = 1
	} else {
		s.room = int32(min(len(s.table.tags)*maxLoad-s.live, 1<<20))
	}
}

// growth is as much as keeps a UUID under 30 bytes. Less would move entries more often.
const growth = 1.75

// rung returns the least size on a stripe's ladder that is at least groups. The 64
// ladders are evenly staggered, so the sets together always have the same share unused.
func rung(groups int, stripe uint64) int {
	offset := float64(stripe) / 64
	return int(math.Ceil(math.Pow(growth, offset+math.Ceil(math.Log(float64(groups))/math.Log(growth)-offset))))
}

// groupsFor returns the size that has room for a multiple of the entries.
func (s *Set) groupsFor(room float64) int { return 1 + int(float64(s.live)*room/maxLoad) }

// shrink gives back memory that is mostly unused. The queue is empty.
func (s *Set) shrink() {
	switch t, groups := &s.table, len(s.table.tags); {
	case s.live == 0 && (groups > 1 || t.arena.size > minChunk): // the least is kept for reuse
		*s = Set{Epoch: s.Epoch + 1}
	case s.live < max(groups*2/3, groups*3/2-200) && groups > smallTable:
		// A quarter full, or less if it may just have grown sixfold. So few can move at once.
		s.move(math.MaxInt)
		s.replace(s.groupsFor(2))
		s.move(math.MaxInt)
	case t.old == nil && t.wasteful():
		s.replace(max(groups, s.groupsFor(1.25)))
		fallthrough
	default:
		s.move(step)
	}
}

// wasteful reports whether the arena is mostly dead records, and enough of them
// to pay for a new table.
func (t *table) wasteful() bool { return t.arena.size > 3*t.arena.live+32*len(t.tags)+4*minChunk }

// replace starts a new table. The queue is empty, and the last replacement is over.
func (s *Set) replace(groups int) {
	old, a := s.table, s.table.arena
	if old.wasteful() {
		a = new(arena)
	}
	s.table = newTable(groups, a)
	s.table.old, s.room = &old, 0
	if groups < largeTable {
		s.queue = nil
	} else if s.queue == nil {
		s.queue = new([queueLength]queued)
	}
}

// move goes on with a replacement, if there is one. The queue is empty.
func (s *Set) move(groups int) {
	if s.table.old != nil {
		s.table.take(groups)
		s.Epoch++
	}
}
