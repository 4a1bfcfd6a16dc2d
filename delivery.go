package idempotency

import "fmt"

// A delivery is what is known of one message on its way through a wrapper.
type delivery struct {
	id, fingerprint string
	ticket          ticket       // of a claim in memory
	remote          *remoteClaim // or on a Claimer

	// The tally is the store's count of trouble with this id before now, and the
	// charge is what this delivery adds to it.
	tally, charge int64

	err     error
	state   state
	outcome Outcome
	handled bool // the handler got the message
}

// The units of a tally, which stored records depend on. A crash or panic in a
// batch has no known culprit, so it marks the messages without counting.
const (
	suspicion = 1
	attempt   = 1000
)

type state uint8

const (
	unknown  state = iota // the store has not answered
	keyless               // there is nothing to ask
	acquired              // this delivery holds the claim
	running               // another does
	done
	reused // done, with another fingerprint
)

// doneWith is the state of a delivery whose id is done with the stored fingerprint.
func doneWith[S string | []byte](stored S, fingerprint string) state {
	if fingerprint != "" && len(stored) > 0 && string(stored) != fingerprint {
		return reused
	}
	return done
}

// runs reports whether d is for the handler, and not a duplicate.
func (d *delivery) runs() bool { return d.state == acquired || d.state == keyless }

// reset makes d ask the store again.
func (d *delivery) reset() {
	if d.state != keyless {
		d.state = unknown
	}
	d.tally = 0
}

// begin assumes that the handler will panic. If it returns, that is corrected.
func (d *delivery) begin(charge int64) {
	d.outcome, d.err, d.charge, d.handled = Failed, errPanicked, charge, true
}

func (d *delivery) succeed() { d.outcome, d.err, d.charge = Ran, nil, 0 }

func (d *delivery) end(outcome Outcome, err error) error {
	d.outcome, d.err = outcome, err
	return err
}

func (d *delivery) unrecorded(cause error) {
	d.outcome, d.err = Unrecorded, fmt.Errorf("%w: recording a success: %w", ErrUnavailable, cause)
}
