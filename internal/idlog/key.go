package idlog

import (
	"crypto/sha256"
	"encoding/binary"
	"hash/maphash"

	"github.com/idempotency/idempotency/internal/short"
)

// A form says how an id's bytes are kept. Two ids are equal exactly when their
// forms and their kept bytes are.
const (
	formPadding = iota // no id: the rest of the chunk is unused
	formText           // a length byte, then the id as it is
	formUUID           // a lower-case canonical UUID, in 16 bytes
	formHex            // 64 lower-case hex digits, in 32 bytes
	formSHA256         // the digest of an id too long to keep
)

var seed = maphash.MakeSeed()

// A Key is an id, ready to be looked up.
type Key struct {
	// Hash is seeded per process. A Log leaves its low 6 bits to the caller.
	Hash uint64

	text   string
	packed [32]byte
	form   byte
	slot   uint // where Find saw room: bucket<<4 | place
}

// Set makes k the key of id.
func (k *Key) Set(id string) {
	b := []byte(id) // read only, so the compiler makes no copy
	switch {
	case len(b) == 36 && b[8] == '-' && b[13] == '-' && b[18] == '-' && b[23] == '-':
		n0, bad0 := nibbles(le.Uint64(b))
		n1, bad1 := nibbles(uint64(le.Uint32(b[9:])) | uint64(le.Uint32(b[14:]))<<32)
		n2, bad2 := nibbles(uint64(le.Uint32(b[19:])) | uint64(le.Uint32(b[24:]))<<32)
		n3, bad3 := nibbles(le.Uint64(b[28:]))
		if bad0|bad1|bad2|bad3 == 0 {
			le.PutUint64(k.packed[:], n0|n1<<4)
			le.PutUint64(k.packed[8:], n2|n3<<4)
			k.form, k.Hash = formUUID, maphash.Bytes(seed, k.packed[:16])
			return
		}
	case len(b) == 64:
		var bad uint64
		for i := 0; i < 32; i += 8 {
			n0, bad0 := nibbles(le.Uint64(b[2*i:]))
			n1, bad1 := nibbles(le.Uint64(b[2*i+8:]))
			le.PutUint64(k.packed[i:], n0|n1<<4)
			bad |= bad0 | bad1
		}
		if bad == 0 {
			k.form, k.Hash = formHex, maphash.Bytes(seed, k.packed[:])
			return
		}
	case len(b) > short.Verbatim:
		k.setDigest(id)
		return
	}
	k.form, k.text, k.Hash = formText, id, maphash.String(seed, id)
}

// setDigest goes through a buffer because converting a long string allocates.
func (k *Key) setDigest(id string) {
	var buf [512]byte
	h := sha256.New()
	for id != "" {
		n := copy(buf[:], id)
		h.Write(buf[:n])
		id = id[n:]
	}
	h.Sum(k.packed[:0])
	k.form, k.Hash = formSHA256, maphash.Bytes(seed, k.packed[:])
}

var le = binary.LittleEndian

// Multiplying a byte by ones repeats it across a word.
const ones = 0x0101010101010101

// nibbles decodes eight hex digits, each to the low half of its byte. It then
// encodes them again, so bad is zero only if all were lower-case hex digits.
func nibbles(digits uint64) (n, bad uint64) {
	n = (digits&(15*ones) + 9*(digits>>6&ones)) & (15 * ones)
	letters := (n + 6*ones) >> 4 & ones
	return n, digits ^ (n + '0'*ones + letters*('a'-10-'0'))
}
