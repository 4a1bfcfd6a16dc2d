package idlog

import (
	"fmt"
	"testing"
)

func find(l *Log, id string) (*Key, uint32, State) {
	k := new(Key)
	k.Set(id, Stripe(id))
	pos, state := l.Find(k, Running|Done)
	return k, pos, state
}

func add(t *testing.T, l *Log, id string, s State) uint32 {
	t.Helper()
	k, _, state := find(l, id)
	if state != 0 {
		t.Fatalf("found %q before it was added", id)
	}
	return l.Add(k, s, id)
}

func TestPositionsWrap(t *testing.T) {
	const start, window, step = 1<<32 - 8*chunkSize, 5000, 1000
	for _, compact := range []bool{false, true} {
		l := &Log{head: start, tail: start}
		add(t, l, "running", Running)
		var marks []*uint32
		for i := range 40 * step {
			add(t, l, fmt.Sprint(i), Done)
			if (i+1)%step != 0 {
				continue
			}
			end := l.End()
			if marks = append(marks, &end); len(marks) > window/step {
				l.DropBefore(*marks[0])
				marks = marks[1:]
			}
			if compact {
				l.Compact(marks)
			}
			for j := max(0, i-2*window); j <= i; j++ {
				_, pos, state := find(l, fmt.Sprint(j))
				if want := j > i-window; (state == Done) != want || want && string(l.Value(pos)) != fmt.Sprint(j) {
					t.Fatalf("after %d ids, %d has state %d", i+1, j, state)
				}
			}
			if _, _, state := find(l, "running"); state != Running {
				t.Fatalf("after %d ids, the running one is gone", i+1)
			}
		}
		if l.head >= start {
			t.Errorf("the head is at %d, and has not wrapped", l.head)
		}
	}
}

func TestOneIDReusesItsSlot(t *testing.T) {
	var l Log
	for i := range 10_000 {
		add(t, &l, fmt.Sprint(i), Done)
	}
	l.reindex()
	room := l.room
	for range 1000 {
		l.Kill(add(t, &l, "again", Running))
	}
	if used := room - l.room; used != 1 {
		t.Errorf("one id took %d slots", used)
	}
}

// Packing must not make two ids one, whichever byte differs.
func TestEveryByteOfAPackedIDCounts(t *testing.T) {
	for id, form := range map[string]byte{
		"0f8fad5b-d9cb-469f-a165-70867728950e":                             formUUID,
		"ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad": formHex,
	} {
		var l Log
		if k, _, _ := find(&l, id); k.form != form {
			t.Errorf("%q has form %d, want %d", id, k.form, form)
		}
		add(t, &l, id, Done)
		for i := range len(id) {
			for b := range 256 {
				if changed := id[:i] + string([]byte{byte(b)}) + id[i+1:]; changed != id {
					add(t, &l, changed, Done)
				}
			}
		}
	}
}

func TestEqualBytesInOtherFormsDiffer(t *testing.T) {
	for _, id := range []string{"0f8fad5b-d9cb-469f-a165-70867728950e", fmt.Sprintf("%064d", 1), fmt.Sprintf("%0200d", 1)} {
		var l Log
		e := l.at(add(t, &l, id, Done))
		k, _, _ := find(&l, string(e[1:idEnd(e)]))
		k.hash = hash(e)
		if _, state := l.Find(k, Done); state != 0 {
			t.Errorf("the bytes that %q is kept in were taken for it", id)
		}
	}
}
