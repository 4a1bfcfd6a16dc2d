package idempotency

import (
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"reflect"
	"strconv"
	"strings"
	"unicode/utf8"
	"unsafe"
)

// Join makes one key of several parts. Distinct lists give distinct keys,
// whatever the parts contain. If any part is "", so is the key: messages that
// lack a part are not taken for copies of each other.
func Join(parts ...string) string {
	key := make([]byte, 0, 128)
	for i, part := range parts {
		if part == "" {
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
// digits. It returns "" for malformed JSON, for any other value, and for a
// string with invalid Unicode, which decoding would make equal to others.
func MetaID(body []byte) string {
	// The decoder matches names in any case, and gives those that are not exact
	// to the first field that fits.
	var envelope struct {
		Other json.RawMessage `json:"META"`
		Meta  struct {
			Other json.RawMessage `json:"ID"`
			ID    json.RawMessage `json:"id"`
		} `json:"meta"`
	}
	if json.Unmarshal(body, &envelope) != nil || len(envelope.Meta.ID) == 0 {
		return ""
	}
	switch raw := string(envelope.Meta.ID); {
	case raw[0] == '-' || '0' <= raw[0] && raw[0] <= '9':
		return raw
	case raw[0] != '"' || !utf8.ValidString(raw):
		return ""
	case !strings.Contains(raw, `\`):
		return raw[1 : len(raw)-1]
	case strings.ContainsRune(unquote(hideReplacements.Replace(strings.ToLower(raw))), utf8.RuneError):
		return "" // half a surrogate pair
	default:
		return unquote(raw)
	}
}

// hideReplacements takes out each U+FFFD that the sender wrote, so that any
// left after decoding is the decoder's.
var hideReplacements = strings.NewReplacer(`\\`, "-", `\ufffd`, "-", "\ufffd", "-")

func unquote(literal string) (s string) {
	if json.Unmarshal([]byte(literal), &s) != nil {
		return ""
	}
	return s
}

// A field is the way from a message to one of its strings: a byte offset, after
// one for each pointer to follow. Reflection finds and checks it once; using it
// on every message as well would cost a sixth of a delivery.
type field struct {
	pointers []uintptr
	offset   uintptr
}

func metaIDField(message reflect.Type) (f field) {
	t := message
	follow := func() {
		if t.Kind() == reflect.Pointer {
			f, t = field{pointers: append(f.pointers, f.offset)}, t.Elem()
		}
	}
	descend := func(name string) bool {
		if follow(); t.Kind() != reflect.Struct {
			return false
		}
		named, ok := t.FieldByName(name)
		for _, i := range named.Index {
			follow()
			f.offset, t = f.offset+t.Field(i).Offset, t.Field(i).Type
		}
		return ok
	}
	if !descend("Meta") || !descend("ID") || t.Kind() != reflect.String {
		panic(fmt.Sprintf("idempotency: %v has no string field Meta.ID; set Guard.Key to say what identifies a message", message))
	}
	return f
}

// in returns the field of the message, or "" if a pointer on the way is nil.
func (f *field) in(message unsafe.Pointer) string {
	p := message
	for _, offset := range f.pointers {
		if p = *(*unsafe.Pointer)(unsafe.Add(p, offset)); p == nil {
			return ""
		}
	}
	return *(*string)(unsafe.Add(p, f.offset))
}
