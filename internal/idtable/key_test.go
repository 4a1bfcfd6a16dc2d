package idtable

import (
	"fmt"
	"strings"
	"testing"
)

func key(id string) *Key {
	k := new(Key)
	k.Set(id)
	return k
}

func addNew(t *testing.T, s *Set, id string) {
	t.Helper()
	if _, r := s.Find(key(id), Any); r != 0 {
		t.Fatalf("found %q before it was added", id)
	}
	s.Add(key(id), Oldest, "")
}

const uuid = "0f8fad5b-d9cb-469f-a165-70867728950e"

// Neither packing nor hashing may make two ids one, whichever byte differs.
func TestEveryByteCounts(t *testing.T) {
	for id, form := range map[string]uint8{
		uuid: formUUID,
		"ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad": formHex,
		"order-1":                7,
		"order-12":               8,
		"orders/11/48000000":     18,
		strings.Repeat("x", 129): formSHA256,
	} {
		if got := key(id).form; got != form {
			t.Errorf("%q has form %d, want %d", id, got, form)
		}
		var s Set
		addNew(t, &s, id)
		for i := range len(id) {
			for b := range 256 {
				if changed := id[:i] + string([]byte{byte(b)}) + id[i+1:]; changed != id {
					addNew(t, &s, changed)
				}
			}
		}
	}
}

func TestEqualHashesDoNotMakeIDsEqual(t *testing.T) {
	ids := []string{uuid, uuid[:35] + "f", "", "\x00", "\x00\x00", "12345678", fmt.Sprintf("%064d", 1), fmt.Sprintf("%064d", 2), fmt.Sprintf("%0200d", 1)}
	for _, id := range ids { // as text, the bytes that each is kept in
		if rest := key(id).rest(); rest != "" {
			ids = append(ids, "12345678"+rest)
		}
	}
	for _, value := range []string{"", "v"} {
		var s Set
		for _, id := range ids {
			k := key(id)
			k.Hash = 1
			if _, r := s.Find(k, Any); r != 0 {
				t.Errorf("%q was taken for another id", id)
			}
			s.Add(k, Oldest, value)
		}
	}
}
