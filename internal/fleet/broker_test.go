package fleet

import (
	"strconv"
	"time"

	"github.com/idempotency/idempotency"
)

// A message is what a producer sent. Two have one id if the producer reused it.
type message struct {
	id, body string
	takes    time.Duration
	flaw     flaw
	badRuns  int // how many more runs show the flaw; negative for all
}

// A parcel is one of the broker's copies of a message.
type parcel struct {
	*message
	deliveries int
}

type broker struct {
	ready           chan *parcel
	unsettled       int
	drained, closed chan struct{}
}

func (f *fleet) publish() {
	f.broker = broker{ready: make(chan *parcel, 64), drained: make(chan struct{}), closed: make(chan struct{})}
	r := f.dice("messages", "", "")
	spread := pick(r, time.Millisecond, f.lease/10, 2*f.lease)
	for i := range 2 + r.IntN(7) {
		m := &message{id: "m" + strconv.Itoa(i), body: "b" + strconv.Itoa(i), takes: f.lease / 50}
		switch {
		case r.percent(8):
			m.id = ""
		case r.percent(10):
			m.id = "m0"
		}
		if r.percent(15) {
			m.takes = 2 * f.lease
		}
		if r.percent(40) {
			m.flaw, m.badRuns = pick(r, flaws...), pick(r, 1, 1, 2, 3, -1)
		}
		if m.id != "" {
			f.accounts[m.id] = &account{id: m.id, handled: map[string]bool{}}
		}
		f.log("message %+v", *m)
		for range 1 + r.IntN(3) {
			f.broker.unsettled++
			f.send(&parcel{message: m}, r.upTo(spread))
		}
	}
}

func (f *fleet) send(p *parcel, delay time.Duration) {
	time.AfterFunc(delay, func() { f.broker.ready <- p })
}

// fetch waits for up to limit parcels. It returns none once the broker is closed.
func (b *broker) fetch(limit int, linger time.Duration) (parcels []*parcel) {
	select {
	case p := <-b.ready:
		parcels = append(parcels, p)
	case <-b.closed:
		return nil
	}
	for time.Sleep(linger); len(parcels) < limit; {
		select {
		case p := <-b.ready:
			parcels = append(parcels, p)
		default:
			return parcels
		}
	}
	return parcels
}

// settle takes a worker's word on a parcel. An acknowledgement may be lost.
func (f *fleet) settle(p *parcel, result error) {
	r := f.dice("settle", p.body, p.id)
	p.deliveries++
	f.require(p.deliveries < 60, "%s %s never gets through: %v", p.id, p.body, result)
	switch {
	case result == nil && r.percent(90), idempotency.Permanent(result), p.badRuns < 0 && p.deliveries > 4, f.failure != "":
		if f.broker.unsettled--; f.broker.unsettled == 0 {
			close(f.broker.drained)
		}
	default:
		f.send(p, r.upTo(time.Duration(p.deliveries)*f.lease/4))
	}
}
