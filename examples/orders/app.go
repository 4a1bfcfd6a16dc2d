package main

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log"
	"math"
	"sync"
	"sync/atomic"
	"unicode/utf8"

	"github.com/idempotency/idempotency"
)

// This file stands in for your queue runtime.

// An Envelope is a message as it travels.
type Envelope struct {
	Job  string          `json:"job"`
	Data json.RawMessage `json:"data"`
	Meta struct {
		ID string `json:"id"`
	} `json:"meta"`
	Attempts int `json:"attempts"`
}

// A Handler's nil acknowledges the message.
type Handler func(context.Context, Envelope) error

const workers, attempts = 4, 3

type app struct {
	out                                 *log.Logger
	routes                              map[string]Handler
	ran, skipped, retried, dropped, bad atomic.Int64
}

func newApp(out io.Writer) *app { return &app{out: log.New(out, "", 0), routes: map[string]Handler{}} }

func (a *app) Handle(urn string, h Handler) { a.routes[urn] = h }

func (a *app) Totals() string {
	return fmt.Sprintf("%d ran, %d skipped, %d retried, %d dropped, %d bad lines",
		a.ran.Load(), a.skipped.Load(), a.retried.Load(), a.dropped.Load(), a.bad.Load())
}

func (a *app) Consume(ctx context.Context, in io.Reader) error {
	var wg sync.WaitGroup
	busy := make(chan struct{}, workers)
	lines := bufio.NewScanner(in)
	lines.Buffer(nil, math.MaxInt)
	for number := 1; lines.Scan(); number++ {
		line := bytes.TrimSpace(bytes.TrimPrefix(lines.Bytes(), []byte("\ufeff")))
		if len(line) == 0 {
			continue
		}
		e, err := a.decode(line)
		if err != nil {
			a.bad.Add(1)
			a.out.Printf("line %d: bad: %v", number, err)
			continue
		}
		busy <- struct{}{}
		wg.Go(func() {
			a.deliver(ctx, number, e)
			<-busy
		})
	}
	wg.Wait()
	if lines.Err() == nil && a.bad.Load()+a.dropped.Load() > 0 {
		return errors.New("not every line was handled")
	}
	return lines.Err()
}

func (a *app) decode(line []byte) (e Envelope, err error) {
	if !utf8.Valid(line) || bytes.Contains(line, []byte{0}) {
		return e, errors.New("not UTF-8 text; save the file as UTF-8")
	}
	if err := json.Unmarshal(line, &e); err != nil {
		return e, fmt.Errorf("not one JSON envelope on a line of its own: %w", err)
	}
	if e.Meta.ID != idempotency.MetaID(line) { // decoding has made it look like other ids
		return e, errors.New(`"meta"."id" must be valid Unicode, and be given once`)
	}
	if a.routes[e.Job] == nil {
		return e, fmt.Errorf("no handler for the job %q", e.Job)
	}
	return e, nil
}

type ranKey struct{}

// noteRun lets deliver tell a run from a skip, which both return nil.
func noteRun(ctx context.Context) { *ctx.Value(ranKey{}).(*bool) = true }

func (a *app) deliver(ctx context.Context, line int, e Envelope) {
	ran := false
	ctx = context.WithValue(ctx, ranKey{}, &ran)
	report := func(count *atomic.Int64, what, why string) {
		count.Add(1)
		a.out.Printf("line %d: %-7s %s %q%s", line, what, e.Job, e.Meta.ID, why)
	}
	for try := 1; ; try, e.Attempts = try+1, e.Attempts+1 {
		switch err := a.routes[e.Job](ctx, e); {
		case err != nil && try < attempts:
			report(&a.retried, "retry", ": "+err.Error())
			continue
		case err != nil:
			report(&a.dropped, "dropped", ": "+err.Error())
		case ran:
			report(&a.ran, "ran", "")
		default:
			report(&a.skipped, "skipped", "")
		}
		return
	}
}
