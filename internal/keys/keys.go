// Package keys turns the ids that programs have into keys, which are strings.
package keys

import (
	"fmt"
	"reflect"
	"slices"
	"strconv"
	"strings"
)

// Types says which ids can be keys, for the text of a panic.
const Types = "a string, an integer or a fmt.Stringer"

var stringer = reflect.TypeFor[fmt.Stringer]()

// Supports reports whether Of takes ids of type t.
func Supports(t reflect.Type) bool {
	zero := reflect.Zero(t)
	return t.Kind() == reflect.String || zero.CanInt() || zero.CanUint() || t.Implements(stringer) || reflect.PointerTo(t).Implements(stringer)
}

// Of returns an id as text, or "" if it is zero or points to zero. Strings and
// integers go by their value, as a String method may give many the same name.
func Of(id reflect.Value) string {
	switch {
	case !id.IsValid() || id.IsZero():
		return ""
	case id.Kind() == reflect.Interface, id.Kind() == reflect.Pointer:
		return Of(id.Elem())
	case id.Kind() == reflect.String:
		return id.String()
	case id.CanInt():
		return strconv.FormatInt(id.Int(), 10)
	case id.CanUint():
		return strconv.FormatUint(id.Uint(), 10)
	case id.CanAddr():
		id = id.Addr()
	case !id.Type().Implements(stringer): // its pointer does
		pointer := reflect.New(id.Type())
		pointer.Elem().Set(id)
		id = pointer
	}
	return id.Interface().(fmt.Stringer).String()
}

const nilUUID = "00000000-0000-0000-0000-000000000000"

// zeroIDs are what encoders write for an id that nobody set.
var zeroIDs = []string{
	nilUUID, "{" + nilUUID + "}", "(" + nilUUID + ")", "urn:uuid:" + nilUUID, "URN:UUID:" + nilUUID,
	strings.Repeat("0", 32), strings.Repeat("\x00", 16), // in hex, and as bytes
	strings.Repeat("A", 22), strings.Repeat("A", 22) + "==", // in base64
	strings.Repeat("0", 26), strings.Repeat("0", 27), strings.Repeat("0", 24), // a ULID, a KSUID, an ObjectID
}

// IfSet returns key, or "" if it spells a zero id such as the nil UUID.
func IfSet(key string) string {
	if len(key) >= 16 && key[10] == key[11] && key[11] == key[12] && slices.Contains(zeroIDs, key) {
		return ""
	}
	return key
}
