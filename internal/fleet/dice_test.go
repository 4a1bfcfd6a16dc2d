package fleet

import (
	"hash/fnv"
	"math/rand/v2"
	"time"
)

// A name says what a choice is about, so that it does not depend on other choices.
type name struct{ what, who, id string }

type dice struct{ *rand.Rand }

// dice returns the choices for the next occasion of that name.
func (f *fleet) dice(what, who, id string) dice {
	n := name{what, who, id}
	f.rolls[n]++
	h := fnv.New64a()
	h.Write([]byte(what + "/" + who + "/" + id))
	const odd = 0x9e3779b97f4a7c15 // spreads small numbers over all the bits
	return dice{rand.New(rand.NewPCG(f.seed*odd, h.Sum64()+f.rolls[n]*odd))}
}

func (r dice) percent(n int) bool { return r.IntN(100) < n }

// upTo is to the nanosecond, so that unrelated things do not happen at one instant.
func (r dice) upTo(d time.Duration) time.Duration { return 1 + time.Duration(r.Int64N(int64(d))) }

func pick[T any](r dice, choices ...T) T { return choices[r.IntN(len(choices))] }
