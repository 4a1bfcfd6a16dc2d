package idlog

import (
	"crypto/sha256"
	"encoding/binary"
	"hash/maphash"
	"math/bits"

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

var (
	seed = maphash.MakeSeed()
	salt = [...]uint64{maphash.String(seed, "a"), maphash.String(seed, "b"), maphash.String(seed, "c") | 1}
)

// Stripe returns a hash of id, seeded per process, for choosing among logs by
// its low 8 bits.
func Stripe(id string) uint64 { return maphash.String(seed, id) }

// A Key is an id, ready to be looked up.
type Key struct {
	hash  uint64 // of the id as it is kept, so that the index can be made from the log
	text  string
	words [4]uint64 // the id in any other form
	form  byte
	slot  uint // where Find saw room: bucket<<4 | place
}

// Set makes k the key of id, given its Stripe.
func (k *Key) Set(id string, stripe uint64) {
	b := []byte(id) // read only, so the compiler makes no copy
	switch {
	case len(b) == 36 && b[8] == '-' && b[13] == '-' && b[18] == '-' && b[23] == '-':
		w0, bad0 := pack(le.Uint64(b), uint64(le.Uint32(b[9:]))|uint64(le.Uint32(b[14:]))<<32)
		w1, bad1 := pack(uint64(le.Uint32(b[19:]))|uint64(le.Uint32(b[24:]))<<32, le.Uint64(b[28:]))
		if bad0|bad1 == 0 {
			k.form, k.words[0], k.words[1], k.hash = formUUID, w0, w1, mix(w0, w1)
			return
		}
	case len(b) == 64:
		w0, bad0 := pack(le.Uint64(b), le.Uint64(b[8:]))
		w1, bad1 := pack(le.Uint64(b[16:]), le.Uint64(b[24:]))
		w2, bad2 := pack(le.Uint64(b[32:]), le.Uint64(b[40:]))
		w3, bad3 := pack(le.Uint64(b[48:]), le.Uint64(b[56:]))
		if bad0|bad1|bad2|bad3 == 0 {
			k.setWide(formHex, w0, w1, w2, w3)
			return
		}
	case len(b) > short.Verbatim:
		k.setDigest(id)
		return
	}
	k.form, k.text, k.hash = formText, id, stripe
}

func (k *Key) setWide(form byte, w0, w1, w2, w3 uint64) {
	k.form, k.hash = form, mixWide(w0, w1, w2, w3)
	k.words[0], k.words[1], k.words[2], k.words[3] = w0, w1, w2, w3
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
	k.setWide(formSHA256, le.Uint64(sum), le.Uint64(sum[8:]), le.Uint64(sum[16:]), le.Uint64(sum[24:]))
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

// mix hashes a packed id for the index, at a third of maphash's cost. Growth
// hashes each id again, about twice.
func mix(a, b uint64) uint64 {
	hi, lo := bits.Mul64(a^salt[0], b^salt[1])
	hi, lo = bits.Mul64(hi^lo, salt[2])
	return hi ^ lo
}

func mixWide(a, b, c, d uint64) uint64 { return mix(mix(a, b)^c, d) }
