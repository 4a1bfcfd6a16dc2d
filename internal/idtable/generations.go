package idtable

import "slices"

// MaxGenerations counts the open one too.
const MaxGenerations = int(MaxRank - Oldest + 1)

// Generations is a Set that counts its done entries by age. An entry joins the open
// generation when it becomes done, and its rank is that generation's place.
type Generations struct {
	number  uint32 // of the open generation
	older   Rank   // generations before the open one
	dropped Rank   // generations before those, still in the table
	open    int    // done entries in the open generation
	Set
	closed []int // done entries in each older generation; none past its end
}

// Advance must come before any other call. It opens the generation with that number,
// which is the open one's or the next, and frees what DropOldest left.
func (g *Generations) Advance(number uint32) {
	if number != g.number || g.dropped > 0 {
		g.catchUp(number)
	}
}

func (g *Generations) catchUp(number uint32) {
	if g.dropped > 0 {
		g.Drop(g.dropped)
		g.dropped = 0
	}
	if number != g.number {
		if g.open > 0 {
			g.closed = append(append(g.closed, make([]int, int(g.older)-len(g.closed))...), g.open)
		}
		g.number, g.older, g.open = number, g.older+1, 0
	}
}

// Has reports whether k has a wanted entry.
func (g *Generations) Has(k *Key, want Rank) bool {
	_, rank := g.Find(k, want)
	return rank != 0
}

// Put gives k a new done entry, and returns the size of the open generation. It
// changes the Epoch if k is running too.
func (g *Generations) Put(k *Key, value string) int {
	if g.Has(k, Any) {
		if g.Delete(k); g.Has(k, Running) {
			g.Epoch++
		}
	}
	g.Add(k, Oldest+g.older, value)
	g.open++
	return g.open
}

// Complete makes a running entry done, and returns as Put does.
func (g *Generations) Complete(p Place) int {
	g.Finish(p, Oldest+g.older)
	g.open++
	return g.open
}

// Delete removes k's done entry.
func (g *Generations) Delete(k *Key) {
	place, rank := g.Find(k, Done)
	switch rank {
	case 0:
		return
	case Oldest + g.older:
		g.open--
	default:
		g.closed[rank-Oldest]--
	}
	if g.Remove(place); g.Len() == 0 {
		g.closed = nil
	}
}

// A Census counts done entries.
type Census struct {
	All    int
	Closed [MaxGenerations]int // by generation, oldest first
}

// Count adds to c.
func (g *Generations) Count(c *Census) {
	c.All += g.open
	for i, n := range g.closed {
		c.All += n
		c.Closed[i] += n
	}
}

// DropOldest removes n closed generations, and returns how many entries they had. It
// leaves the work to Advance, so that evicting need not go through every table.
func (g *Generations) DropOldest(n int) (entries int) {
	gone := g.closed[:min(n, len(g.closed))]
	for _, done := range gone {
		entries += done
	}
	if g.closed = g.closed[len(gone):]; len(g.closed) == 0 {
		g.closed = nil
	}
	g.older, g.dropped = g.older-Rank(n), Rank(n)
	return entries
}

// MergeClosed makes one generation of the ith and the next.
func (g *Generations) MergeClosed(i int) {
	if i+1 < len(g.closed) {
		g.closed[i+1] += g.closed[i]
		g.closed = slices.Delete(g.closed, i, i+1)
	}
	g.older--
	g.Merge(Oldest + Rank(i))
}
