package wiring

import "unsafe"

// Reordered reports whether a value of before is in another place in after, which
// began as its copy. A value that was only changed has not moved. Values are compared
// by their bytes, since M may have no ==, and what it points to may be in use.
func Reordered[M any](before, after []M) bool {
	bytes := func(m *M) string { return unsafe.String((*byte)(unsafe.Pointer(m)), unsafe.Sizeof(*m)) }
	newcomers := map[string]bool{}
	for i := range after {
		if now := bytes(&after[i]); now != bytes(&before[i]) {
			newcomers[now] = true
		}
	}
	for i := 0; i < len(before) && len(newcomers) > 0; i++ {
		if newcomers[bytes(&before[i])] {
			return true
		}
	}
	return false
}
