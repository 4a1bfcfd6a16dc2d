// Package redisstore keeps a consumer's record in Redis 7 or later, shared by
// any number of processes.
//
//	store, err := redisstore.New(ctx, redisstore.GoRedis(rdb), "billing", nil)
//
// A record that Redis loses lets its message run again; no message is lost. To
// keep records, set maxmemory-policy to noeviction and turn on appendonly. A
// failover can still lose the newest, as replication is asynchronous.
package redisstore

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"time"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/handoff"
	"github.com/idempotency/idempotency/internal/setup"
	"github.com/idempotency/idempotency/internal/short"
)

// Options are the settings of a [Store].
type Options struct {
	// TTL is how long a finished id is kept. Zero means 24 hours.
	TTL time.Duration
}

// A Store is an [idempotency.Claimer] on Redis. It needs no closing; the client
// stays the caller's.
type Store struct {
	spareConnection
	client    Client
	prefix    string
	retention int64  // in milliseconds
	keep      string // the same, as an argument
}

type spareConnection = handoff.Spare

// New returns the record of the consumer that namespace names, in letters,
// digits, '.', '_' and '-'. It writes and removes a test record, so that a wrong
// set-up fails here. opts may be nil.
func New(ctx context.Context, client Client, namespace string, opts *Options) (*Store, error) {
	if client == nil {
		return nil, wrap(errors.New("the client is nil; pass one, such as GoRedis(rdb)"))
	}
	if opts == nil {
		opts = &Options{}
	}
	retention, err := setup.Check(namespace, opts.TTL)
	if err != nil {
		return nil, wrap(err)
	}
	keeping := func(ms int64) *Store {
		return &Store{func() bool { return true }, client, "idempotency:" + namespace + ":", ms, strconv.FormatInt(ms, 10)}
	}
	if err := setup.Probe(ctx, "redisstore", keeping(setup.ProbeRetention)); err != nil {
		return nil, fmt.Errorf("%w (the store needs a writable Redis 7 or later)", err)
	}
	return keeping(retention), nil
}

func wrap(err error) error { return setup.Wrap("redisstore", err) }

var get, set = []string{"GET"}, []string{"SET"}

func (s *Store) key(id string) string { return s.prefix + short.Form(id) }

func (s *Store) script(script []string, c *idempotency.Claim, lease time.Duration) Command {
	return Command{Name: script, Key: s.key(c.ID), Args: []string{
		strconv.FormatInt(c.Token, 10), strconv.FormatInt(c.Add, 10), s.keep, s.lifetime(lease),
	}}
}

func (s *Store) lifetime(lease time.Duration) string {
	return strconv.FormatInt(s.retention+setup.Millis(lease), 10)
}

func (s *Store) ask(ctx context.Context, c Command) (record, error) {
	commands := []Command{c}
	s.client.Do(ctx, commands)
	r, err := read(&commands[0])
	return r, wrap(err)
}

// Seen reports whether the id is done.
func (s *Store) Seen(ctx context.Context, messageID string) (bool, error) {
	r, err := s.ask(ctx, Command{Name: get, Key: s.key(messageID)})
	return r.done, err
}

// Remember records the id as done, and starts its TTL afresh if it was.
func (s *Store) Remember(ctx context.Context, messageID string) error {
	claims := []idempotency.Claim{{ID: messageID, State: idempotency.Done}}
	return errors.Join(s.Finish(ctx, claims), claims[0].Err)
}

// Forget removes the id's record, unless a claim on it is running.
func (s *Store) Forget(ctx context.Context, messageID string) error {
	_, err := s.ask(ctx, Command{Name: forgetScript, Key: s.key(messageID)})
	return err
}

// Claim implements [idempotency.Claimer].
func (s *Store) Claim(ctx context.Context, claims []idempotency.Claim, lease time.Duration) error {
	// One plain command settles the common cases: a new id and a done one.
	lifetime := s.lifetime(lease)
	commands, args := make([]Command, len(claims)), make([][5]string, len(claims))
	for i := range claims {
		c := &claims[i]
		args[i] = [...]string{openRecord(c.Add, s.keep, c.Token), "NX", "GET", "PX", lifetime}
		commands[i] = Command{Name: set, Key: s.key(c.ID), Args: args[i][:]}
	}
	s.client.Do(ctx, commands)

	var open []*idempotency.Claim
	for i := range claims {
		c := &claims[i]
		if commands[i].Null && commands[i].Err == nil {
			c.State, c.Tally = idempotency.Acquired, c.Add
		} else if answer(c, &commands[i], idempotency.Running); c.Err == nil && c.State != idempotency.Done {
			commands[len(open)] = s.script(claimScript, c, lease)
			open = append(open, c)
		}
	}
	if len(open) > 0 {
		s.client.Do(ctx, commands[:len(open)])
		for i, c := range open {
			answer(c, &commands[i], idempotency.Running)
		}
	}
	return nil
}

// answer fills in c from the record that the command returned.
func answer(c *idempotency.Claim, command *Command, ifAnothers idempotency.ClaimState) {
	switch r, err := read(command); {
	case err != nil:
		c.State, c.Err = 0, wrap(err)
	case r.token == c.Token:
		c.State, c.Tally = idempotency.Acquired, r.tally
	case r.done && ifAnothers == idempotency.Running:
		c.State, c.Fingerprint = idempotency.Done, r.fingerprint
	default:
		c.State = ifAnothers
	}
}

// Renew implements [idempotency.Claimer].
func (s *Store) Renew(ctx context.Context, claims []idempotency.Claim, lease time.Duration) error {
	commands := make([]Command, len(claims))
	for i := range claims {
		commands[i] = s.script(renewScript, &claims[i], lease)
	}
	s.client.Do(ctx, commands)
	for i := range claims {
		answer(&claims[i], &commands[i], idempotency.Lost)
	}
	return nil
}

// Finish implements [idempotency.Claimer].
func (s *Store) Finish(ctx context.Context, claims []idempotency.Claim) error {
	plain := []string{donePrefix, "PX", s.keep}
	commands := make([]Command, len(claims))
	for i := range claims {
		switch c := &claims[i]; {
		case c.State != idempotency.Done:
			commands[i] = s.script(releaseScript, c, 0)
		case c.Fingerprint == "":
			commands[i] = Command{Name: set, Key: s.key(c.ID), Args: plain}
		default:
			commands[i] = Command{Name: set, Key: s.key(c.ID), Args: []string{donePrefix + c.Fingerprint, "PX", s.keep}}
		}
	}
	s.client.Do(ctx, commands)
	for i := range claims {
		c := &commands[i]
		if c.Err == nil && claims[i].State == idempotency.Done && c.Reply != "OK" {
			c.Err = fmt.Errorf("the reply to SET was %q", c.Reply)
		}
		claims[i].Err = wrap(c.Err)
	}
	return nil
}
