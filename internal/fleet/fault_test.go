package fleet

import (
	"slices"
	"time"

	"github.com/idempotency/idempotency/internal/model"
)

// scheduleFault plans a crash, a freeze, an outage or the loss of a record.
func (f *fleet) scheduleFault(r dice) {
	w, length := pick(r, f.workers...), r.upTo(pick(r, f.lease/4, 3*f.lease))
	victims, refusing := pick(r, []*worker{w}, f.workers), r.percent(50)
	lost := f.accounts[pick(r, "m0", "m1")]
	f.after(r.upTo(pick(r, f.lease/10, 3*f.lease)), pick(r,
		func() { w.process.crash() },
		func() {
			f.log("%s freezes for %v", w.name, length)
			w.process.frozenUntil = w.process.trouble(length)
		},
		func() {
			for _, w := range victims {
				f.log("%s is cut off for %v", w.name, length)
				w.process.cutOffUntil, w.process.refusing = w.process.trouble(length), refusing
			}
		},
		func() {
			if lost != nil && f.store == shared { // a transaction's record is as safe as its writes
				f.log("the store loses %s", lost.id)
				f.records.Edit(lost.id, func(r *model.Record) { *r = model.Record{} })
				lost.wiped, lost.owner = true, nil
			}
		},
	))
}

// crash leaves the process's goroutines to run out, unheard by the store and the broker.
func (p *process) crash() {
	if !p.dead() {
		p.log("%s crashes", p.name)
		p.kill()
		p.boot(p.worker)
	}
}

func (p *process) dead() bool { return p.life.Err() != nil }

// thaw returns once the process is not frozen.
func (p *process) thaw(r dice) {
	for time.Now().Before(p.frozenUntil) {
		p.pause(time.Until(p.frozenUntil)+r.upTo(time.Millisecond), nil)
	}
}

// trouble notes that the process cannot be held to its leases for a time, and returns its end.
func (p *process) trouble(length time.Duration) time.Time {
	end := time.Now().Add(length)
	if end.After(p.troubledUntil) {
		p.troubledUntil = end
	}
	return end
}

// badCall notes a call that goes wrong, and returns what ends it.
func (p *process) badCall() (end func()) {
	ended := new(time.Time)
	p.badCalls = append(p.badCalls, ended)
	return func() { *ended = time.Now() }
}

// troubled reports whether the process has since had more than the given number of
// bad calls, or worse.
func (p *process) troubled(since time.Time, bearable int) bool {
	bad := slices.DeleteFunc(slices.Clone(p.badCalls), func(end *time.Time) bool { return !end.IsZero() && end.Before(since) })
	return p.dead() || !p.troubledUntil.Before(since) || len(bad) > bearable
}
