package idempotency

import (
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"reflect"
	"strconv"

	"github.com/idempotency/idempotency/internal/keys"
)

// KeyOf returns a string, an integer or a [fmt.Stringer], such as a UUID or a
// ULID, as a key. An id that is unset gives "": the zero value, or the nil UUID.
// Strings and integers go by their value even if they have a String method.
// KeyOf panics for any other type.
//
// Where 0 is a real id, as with partitions and offsets, use package strconv.
func KeyOf[T comparable](id T) string {
	v := reflect.ValueOf(id)
	if v.IsValid() && !keys.Supports(v.Type()) {
		panic(fmt.Sprintf("idempotency: KeyOf got a %T; pass %s, or Join the id's parts", id, keys.Types))
	}
	return keys.IfSet(keys.Of(v))
}

// Join makes one key of several parts. Distinct lists give distinct keys,
// whatever the parts contain. If any part is "", or the last is the nil UUID, the
// key is "": messages that lack an id are not taken for copies of each other.
func Join(parts ...string) string {
	key := make([]byte, 0, 128)
	for i, part := range parts {
		if part == "" || i == len(parts)-1 && keys.IfSet(part) == "" {
			return ""
		}
		if i > 0 {
			key = append(key, ',')
		}
		key = strconv.AppendInt(key, int64(len(part)), 10)
		key = append(append(key, ':'), part...)
	}
	return string(key)
}

// Digest returns the SHA-256 of body in hex, or "" if body is empty. As a key it
// makes equal bodies one message, even if they were sent twice on purpose.
func Digest(body []byte) string {
	if len(body) == 0 {
		return ""
	}
	sum := sha256.Sum256(body)
	return hex.EncodeToString(sum[:])
}

// MetaID returns meta.id of a JSON envelope: a string, or a number by its exact
// digits. Names match in any case, as in package json, and an exact name wins. A
// byte order mark is ignored. It returns "" for malformed JSON, for any other
// value, and for a string with invalid Unicode, which decoding would make equal
// to others.
func MetaID(body []byte) string { return keys.InEnvelope(body) }
