package idtable

import "testing"

func TestLivePagesShareNoGroup(t *testing.T) {
	const most = mostPages * pageGroups
	sizes := []int{1, pageGroups - 1, pageGroups, pageGroups + 1, most, most + 1, most + pageGroups}
	for _, groups := range sizes {
		newPages(groups).recycle()
	}
	taken := map[*[slots]entry]bool{}
	for _, groups := range sizes {
		ps := newPages(groups)
		for g := range uint(groups) {
			if taken[ps.of(g)] {
				t.Fatalf("group %d of %d is in use elsewhere", g, groups)
			}
			taken[ps.of(g)] = true
		}
	}
}
