// Package handoff is what a guard and this module's stores tell each other beyond
// the Claimer contract, most of it for sqlstore.WrapTx.
package handoff

import (
	"context"
	"time"
)

// A Claim is the claim under which a handler runs.
type Claim struct {
	ID, Fingerprint string
	Token           int64 // 0 if the message has no key
	Lease           time.Duration

	// Deposit returns the tally that the record should have if the process dies
	// from now on. The guard then takes it as stored, and corrects it at release.
	Deposit func() int64
}

// A Reader is a store whose handler reads its Claim. Embed Reads to be one.
type Reader interface{ readsClaims() }

// Reads makes a store a Reader.
type Reads struct{}

func (Reads) readsClaims() {}

// Spare reports whether a store can take one more call at a time cheaply.
type Spare func() bool

// A Sparer is a store that embeds a Spare.
type Sparer interface{ spare() Spare }

func (s Spare) spare() Spare { return s }

// SpareOf returns the Spare of s, or nil if s is.
func SpareOf(s Sparer) Spare {
	if s == nil {
		return nil
	}
	return s.spare()
}

type key struct{}

// With returns a context that carries c.
func With(ctx context.Context, c Claim) context.Context { return context.WithValue(ctx, key{}, c) }

// From returns the Claim in ctx.
func From(ctx context.Context) Claim {
	c, _ := ctx.Value(key{}).(Claim)
	return c
}

// StoreError is a handler's way to say that the store failed before any work
// began. The guard gives the claim back and treats it as the store's answer.
type StoreError struct{ Err error }

func (e StoreError) Error() string { return e.Err.Error() }

// NotStarted returns the cause if err is a StoreError, and otherwise nil.
func NotStarted(err error) error {
	e, _ := err.(StoreError) //nolint:errorlint // a wrapped one is not this handler's own
	return e.Err
}
