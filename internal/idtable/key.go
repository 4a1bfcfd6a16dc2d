package idtable

import (
	"crypto/sha256"
	"encoding/binary"
	"hash/maphash"
	"unsafe"

	"github.com/idempotency/idempotency/internal/short"
)

// A form says how an id is kept. Those up to short.Verbatim are text of that length.
const (
	formUUID   = short.Verbatim + 1 + iota // a lower-case canonical UUID, in 16 bytes
	formHex                                // 64 lower-case hex digits, in 32
	formSHA256                             // the digest of an id too long to keep
)

// A Key is an id, ready to be looked up: its form, its hash, and the rest of its
// kept bytes after the first 8.
//
// The hash is those 8, scrambled one to one, xor a maphash of the others. So given
// the rest it stands for them exactly, and is stored in their place.
// Two ids are equal exactly when their forms, hashes and rests are.
type Key struct {
	Hash uint64 // seeded per process

	words [(short.Verbatim - 8) / 8]uint64 // the rest; a copy, so that an id can live on its caller's stack
	form  uint8
	sink  uint8 // keeps reads that only fill the cache
}

var (
	seed = maphash.MakeSeed()
	salt = maphash.String(seed, "salt")
)

// Set makes k the key of id.
func (k *Key) Set(id string) {
	if len(id) == 36 && id[8] == '-' && id[13] == '-' && id[18] == '-' && id[23] == '-' {
		// Leaving out one digit makes maphash quicker, and 16 ids share a hash at worst.
		others, b := maphash.String(seed, id[20:]), []byte(id) // b is only read, so not a copy
		w0, bad0 := pack(le.Uint64(b), uint64(le.Uint32(b[9:]))|uint64(le.Uint32(b[14:]))<<32)
		k.Hash = scramble(w0) ^ others // first, as the lookup waits for it
		w1, bad1 := pack(uint64(le.Uint32(b[19:]))|uint64(le.Uint32(b[24:]))<<32, le.Uint64(b[28:]))
		if bad0|bad1 == 0 {
			k.form, k.words[0] = formUUID, w1
			return
		}
	}
	k.setOther(id)
}

func (k *Key) setOther(id string) {
	b := []byte(id)
	switch {
	case len(b) < 8:
		var first [8]byte
		copy(first[:], b)
		k.form, k.Hash = uint8(len(b)), scramble(le.Uint64(first[:]))
		return
	case len(b) == 64:
		w0, bad0 := pack(le.Uint64(b), le.Uint64(b[8:]))
		w1, bad1 := pack(le.Uint64(b[16:]), le.Uint64(b[24:]))
		w2, bad2 := pack(le.Uint64(b[32:]), le.Uint64(b[40:]))
		w3, bad3 := pack(le.Uint64(b[48:]), le.Uint64(b[56:]))
		if bad0|bad1|bad2|bad3 == 0 {
			k.words[0], k.words[1], k.words[2] = w1, w2, w3
			k.form, k.Hash = formHex, scramble(w0)^maphash.String(seed, id[16:])
			return
		}
	case len(b) > short.Verbatim:
		k.setDigest(id)
		return
	}
	k.form, k.Hash = uint8(len(b)), scramble(le.Uint64(b))^maphash.String(seed, id[8:])
	copy(k.bytes(), id[8:])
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
	sum := h.Sum(buf[:0])
	copy(k.bytes(), sum[8:])
	k.form, k.Hash = formSHA256, scramble(le.Uint64(sum))^maphash.Bytes(seed, sum[8:])
}

// rest is valid while k is unchanged.
func (k *Key) rest() string { return unsafe.String(&k.bytes()[0], restSize(k.form)) }

func (k *Key) bytes() []byte { return (*[short.Verbatim - 8]byte)(unsafe.Pointer(&k.words))[:] }

func restSize(form uint8) int {
	switch form {
	case formUUID:
		return 8
	case formHex, formSHA256:
		return 24
	}
	return max(int(form)-8, 0)
}

// scramble is one to one, as each of its steps can be undone. Its high bits are the best.
func scramble(x uint64) uint64 {
	x = (x ^ salt) * 0xff51afd7ed558ccd // MurmurHash3's odd multipliers
	return (x ^ x>>33) * 0xc4ceb9fe1a85ec53
}

var le = binary.LittleEndian

// Multiplying a byte by ones repeats it across a word.
const ones = 0x0101010101010101

// pack decodes 16 hex digits, interleaving a's with b's. bad is zero only if all
// were lower-case hex digits: 0x30 to 0x39, or 0x61 to 0x66.
func pack(a, b uint64) (n, bad uint64) {
	const low = 0x0f * ones
	high := a>>4&low | b&^low
	letters := high >> 2 & (0x11 * ones)
	n = (a&low | b&low<<4) + 9*letters
	above9 := n >> 3 & (n>>2 | n>>1) & (0x11 * ones)
	return n, (high ^ (0x33*ones + 3*letters)) | (letters ^ above9)
}
