package idtable

import (
	"slices"
	"sync"
)

// Pages hold a table's entries. They are of one size so that a new table can use
// those of an old one: fresh memory would cost a sixth of the time of filling a set.
type pages [][][slots]entry

const (
	pageGroups = 256

	// Each page adds to every collection, so a table with more is allocated whole.
	mostPages = 32
)

type page = [pageGroups][slots]entry

var sparePages = sync.Pool{New: func() any { return new(page) }}

// newPages returns room for that many groups. It is not zeroed: only slots that have
// a rank are read.
func newPages(groups int) pages {
	ps := make(pages, 0, (groups+pageGroups-1)/pageGroups)
	for ; groups >= pageGroups && cap(ps) <= mostPages; groups -= pageGroups {
		ps = append(ps, sparePages.Get().(*page)[:])
	}
	return slices.AppendSeq(ps, slices.Chunk(make([][slots]entry, groups), pageGroups))
}

func (ps pages) of(group uint) *[slots]entry { return &ps[group/pageGroups][group%pageGroups] }

func (ps pages) recycle() {
	for _, p := range ps {
		if len(p) == pageGroups && len(ps) <= mostPages {
			sparePages.Put((*page)(p))
		}
	}
}
