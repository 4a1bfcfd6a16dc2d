package redisstore

import (
	"hash/maphash"
	"sync/atomic"
)

// openIDs holds the hashes of ids that were lately seen running elsewhere, or were
// released here. Only a script can claim those, so it is sent at once, which saves
// a round trip. A wrong guess costs time and nothing else.
type openIDs [1024]atomic.Uint64

var seed = maphash.MakeSeed()

func (o *openIDs) slot(id string) (*atomic.Uint64, uint64) {
	hash := maphash.String(seed, id)
	return &o[hash%uint64(len(o))], hash
}

func (o *openIDs) has(id string) bool {
	slot, hash := o.slot(id)
	return slot.Load() == hash
}

func (o *openIDs) mark(id string, open bool) {
	if slot, hash := o.slot(id); open {
		slot.Store(hash)
	} else if slot.Load() == hash {
		slot.Store(0)
	}
}
