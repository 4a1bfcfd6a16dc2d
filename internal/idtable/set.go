// Package idtable keeps ids, each with a rank and perhaps a value, in memory that
// holds no pointers for the collector to follow.
//
// In a large set the time goes on waiting for memory, so the layout is made to wait
// little. Only the table's tags need stay in the processor's cache, and they are
// enough to tell that an id is new. A UUID lies in the table itself, so finding one
// waits once. Writing an entry would wait too, at the caller's next unlock, so new
// entries are queued and their writes wait together.
package idtable

// A Rank is Running, or says when an id was done: from Oldest up to MaxRank.
type Rank = uint8

// The ranks that have names.
const (
	Running Rank = 1
	Oldest  Rank = 2
	MaxRank Rank = 127
)

// Done and Any, like Running, say which entries Find is to look for.
const (
	Done = Oldest
	Any  = Running | Done
)

// A Set is not safe for concurrent use. The zero value is empty.
type Set struct {
	// Epoch changes when entries move.
	Epoch uint32

	queued int32
	room   int32 // Adds until makeRoom is due
	live   int
	queue  *[queueLength]queued // nil if the table is small enough to be in the cache
	table  table
}

const queueLength = 32

// A queued entry has a slot and a tag, but its rank in the table is still 0.
type queued struct {
	entry
	place Place
	rank  Rank
}

// A Place is where an entry is, while the set's Epoch lasts: its group, its slot
// in 3 bits, a bit for being in the old table, and 5 for its turn in the queue.
type Place uint32

func place(group, slot uint) Place { return Place(group)<<9 | Place(slot)<<6 }

const inOld Place = queueLength

func (s *Set) at(p Place) (t *table, group, slot uint) {
	if t = &s.table; p&inOld != 0 {
		t = t.old
	}
	return t, uint(p >> 9), uint(p >> 6 & 7)
}

// Find returns a wanted entry for k, or a rank of 0.
func (s *Set) Find(k *Key, want Rank) (Place, Rank) {
	if len(s.table.tags) == 0 {
		return 0, 0
	}
	for t, which := &s.table, Place(0); t != nil; t, which = t.old, inOld {
		for g := t.home(k.Hash); ; {
			for m := matches(t.tags[g], tag(k.Hash)); m != 0; m &= m - 1 {
				ranks, entries := &t.ranks[g], &t.entries[g]
				// These addresses do not depend on the tags, so a processor that
				// expects a match fetches them while it waits for the tags.
				k.sink = uint8(entries[0].hash+entries[3].hash+entries[6].hash) + ranks[0]
				p, e, r := place(g, first(m))|which, entries[first(m)], ranks[first(m)]
				if r == 0 {
					q := s.inQueue(p)
					p, e, r = q.place, q.entry, q.rank
				}
				if e.hash != k.Hash || min(r&^inArena, Done)&want == 0 {
					continue
				}
				if r < inArena && e.word == k.words[0] && k.form == formUUID || r >= inArena && t.arena.holds(ref(e.word), k) {
					return p, r &^ inArena
				}
			}
			if t.tags[g]&spillBit(k.Hash) == 0 {
				break
			}
			if g = t.next(g); g == t.home(k.Hash) {
				break
			}
		}
	}
	return 0, 0
}

// Len returns the number of entries.
func (s *Set) Len() int { return s.live }

// Value returns an entry's value, which is valid until the set changes.
func (s *Set) Value(p Place) []byte {
	s.flush()
	if t, g, slot := s.at(p); t.ranks[g][slot] >= inArena {
		return t.arena.value(ref(t.entries[g][slot].word))
	}
	return nil
}

// Add makes an entry, whether or not k has one. The value has at most 255 bytes.
func (s *Set) Add(k *Key, r Rank, value string) Place {
	if s.room == 0 {
		s.makeRoom(Stripe(k.Hash))
	}
	s.room--
	s.live++
	t, e := &s.table, entry{k.Hash, k.words[0]}
	if k.form != formUUID || value != "" {
		e.word, r = uint64(t.arena.add(k, value)), r|inArena
	}
	g := t.home(e.hash)
	if full(t.tags[g]) {
		g = t.spill(g, e.hash)
	}
	slot := reserve(&t.tags[g], e.hash)
	if s.queue == nil {
		t.entries[g][slot], t.ranks[g][slot] = e, r
		return place(g, slot)
	}
	if int(s.queued) == len(s.queue) {
		s.flush()
	}
	p := place(g, slot) | Place(s.queued)
	s.queue[s.queued] = queued{e, p, r}
	s.queued++
	return p
}

// inQueue returns the entry of a slot that has a tag and no rank.
func (s *Set) inQueue(p Place) *queued {
	for i := s.queued - 1; ; i-- {
		if s.queue[i].place == p|Place(i) {
			return &s.queue[i]
		}
	}
}

func (s *Set) flush() {
	for i := range s.queued {
		q := &s.queue[i]
		t, g, slot := s.at(q.place)
		t.entries[g][slot], t.ranks[g][slot] = q.entry, q.rank
	}
	s.queued = 0
}

// Finish gives a Running entry another rank.
func (s *Set) Finish(p Place, r Rank) {
	if turn := int32(p % queueLength); turn < s.queued && s.queue[turn].place == p {
		s.queue[turn].rank += r - Running
	} else {
		t, g, slot := s.at(p)
		t.ranks[g][slot] += r - Running
	}
}

// Remove removes an entry.
func (s *Set) Remove(p Place) {
	s.flush()
	t, g, slot := s.at(p)
	t.free(g, slot)
	s.live--
	s.shrink()
}

// Drop removes the done entries of the n oldest ranks. The others move down by n.
func (s *Set) Drop(n Rank) { s.lower(Running+n, n, true) }

// Merge makes one rank of r and the next. Those above move down by 1.
func (s *Set) Merge(r Rank) { s.lower(r, 1, false) }

func (s *Set) lower(above, n Rank, removeRest bool) {
	s.flush()
	for t := &s.table; t != nil; t = t.old {
		s.live -= t.lower(above, n, removeRest)
	}
	if s.table.tags != nil {
		s.shrink()
	}
}
