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
	"crypto/rand"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/remote"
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
	client    Client
	prefix    string
	retention int64  // in milliseconds
	keep      string // the same, as an argument

	claimWhenFull []string // the script for a claim that a full server has refused
	open          openIDs
	quits, checks setup.Throttle
}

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
	prefix := "idempotency:" + namespace + ":"
	keeping := func(ms int64, claimWhenFull []string) *Store {
		return &Store{client: client, prefix: prefix, retention: ms, keep: strconv.FormatInt(ms, 10), claimWhenFull: claimWhenFull}
	}
	// A worker must be able to start on a full server, so test records are let in.
	test := keeping(setup.ProbeRetention, claimTestScript)
	if err = setup.Probe(ctx, "redisstore", test); err == nil {
		err = test.probeScripts(ctx)
	}
	if err != nil {
		return nil, fmt.Errorf("%w (the store needs a writable Redis 7 or later, and a user with the ACL rules ~%s* +get +set +del +pttl +eval)", err, prefix)
	}
	return keeping(retention, claimKnownScript), nil
}

// probeScripts runs the scripts that only a race, a failure or a full server calls
// for. Redis checks the right to a command only when a script reaches it.
func (s *Store) probeScripts(ctx context.Context) error {
	id := rand.Text()
	owner, rival := &idempotency.Claim{ID: id, Token: 1, Add: 1}, &idempotency.Claim{ID: id, Token: 2}
	held := record{tally: 1, retention: s.retention, token: owner.Token}
	for _, step := range []struct {
		command Command
		want    record
	}{
		{s.script(claimTestScript, owner, time.Minute), held},
		{s.script(claimKnownScript, rival, time.Minute), held},
		{s.script(renewScript, owner, time.Minute), held},
		{s.script(releaseScript, owner, 0), record{tally: 2, retention: s.retention}},
		{s.recordWhenFull(owner), record{done: true}},
		{Command{Name: get, Key: s.key(id)}, record{done: true}},
		{s.script(forgetScript, owner, 0), record{}},
	} {
		if got, err := s.ask(ctx, id, step.command); err != nil {
			return err
		} else if got != step.want {
			return wrap(errors.New("a script left a test record in the wrong state"))
		}
	}
	return nil
}

func wrap(err error, claims ...idempotency.Claim) error {
	return setup.Wrap("redisstore", err, claims...)
}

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

func (s *Store) ask(ctx context.Context, id string, c Command) (record, error) {
	commands := []Command{c}
	s.send(ctx, commands)
	r, err := read(&commands[0])
	return r, wrap(err, idempotency.Claim{ID: id})
}

// Seen reports whether the id is done.
func (s *Store) Seen(ctx context.Context, messageID string) (bool, error) {
	r, err := s.ask(ctx, messageID, Command{Name: get, Key: s.key(messageID)})
	return r.done, err
}

// Remember records the id as done, and starts its TTL afresh if it was.
func (s *Store) Remember(ctx context.Context, messageID string) error {
	claims := []idempotency.Claim{{ID: messageID, State: idempotency.Done}}
	return errors.Join(s.Finish(ctx, claims), claims[0].Err)
}

// Forget removes the id's record, unless a claim on it is running.
func (s *Store) Forget(ctx context.Context, messageID string) error {
	_, err := s.ask(ctx, messageID, Command{Name: forgetScript, Key: s.key(messageID)})
	return err
}

// Lookup tells what the store knows of an id. It changes nothing.
func (s *Store) Lookup(ctx context.Context, messageID string) (idempotency.Record, error) {
	commands := []Command{{Name: lookupScript, Key: s.key(messageID)}}
	s.send(ctx, commands)
	var left string
	left, commands[0].Reply, _ = strings.Cut(commands[0].Reply, " ")
	r, err := read(&commands[0])
	ms, _ := strconv.ParseInt(left, 10, 64) // there is none without a record
	if r.done {
		return idempotency.Record{Done: true, Expires: time.UnixMilli(time.Now().UnixMilli() + ms)}, nil
	}
	running := r.token != 0 && ms > r.retention
	return idempotency.Record{Running: running, Failures: remote.Failures(r.tally, r.token, running)}, wrap(err, idempotency.Claim{ID: messageID})
}

// Claim implements [idempotency.Claimer].
func (s *Store) Claim(ctx context.Context, claims []idempotency.Claim, lease time.Duration) error {
	// One plain command settles the common cases: a new id and a done one.
	lifetime := s.lifetime(lease)
	commands, args := make([]Command, len(claims)), make([][5]string, len(claims))
	for i := range claims {
		if c := &claims[i]; s.open.has(c.ID) {
			commands[i] = s.script(claimScript, c, lease)
		} else {
			args[i] = [...]string{openRecord(c.Add, s.keep, c.Token), "NX", "GET", "PX", lifetime}
			commands[i] = Command{Name: set, Key: s.key(c.ID), Args: args[i][:]}
		}
	}
	s.send(ctx, commands)
	s.followUp(ctx, commands, func(i int) (Command, bool) {
		if !commands[i].plain() || !strings.HasPrefix(commands[i].Reply, openPrefix) {
			return Command{}, false
		}
		return s.script(claimScript, &claims[i], lease), true
	})
	s.whenFull(ctx, commands, func(i int) (Command, bool) { return s.script(s.claimWhenFull, &claims[i], lease), true })

	for i := range claims {
		c, command := &claims[i], &commands[i]
		if command.plain() && command.Null && command.Err == nil {
			c.State, c.Tally = idempotency.Acquired, c.Add
			continue
		}
		answer(c, command, idempotency.Running)
		s.open.mark(c.ID, c.State == idempotency.Running)
	}
	return nil
}

// answer fills in c from the record that the command returned.
func answer(c *idempotency.Claim, command *Command, ifAnothers idempotency.ClaimState) {
	switch r, err := read(command); {
	case err != nil:
		c.State, c.Err = 0, wrap(err, *c)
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
	s.send(ctx, commands)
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
	s.send(ctx, commands)
	s.whenFull(ctx, commands, func(i int) (Command, bool) {
		return s.recordWhenFull(&claims[i]), claims[i].State == idempotency.Done
	})
	for i := range claims {
		c, command := &claims[i], &commands[i]
		if command.Err == nil && !finished(c, command) {
			command.Err = fmt.Errorf("the reply %q does not show that the claim has ended", command.Reply)
		}
		c.Err = wrap(command.Err, *c)
		if c.State != idempotency.Done {
			s.open.mark(c.ID, strings.HasPrefix(command.Reply, openPrefix))
		}
	}
	return nil
}

func (s *Store) recordWhenFull(c *idempotency.Claim) Command {
	command := s.script(recordScript, c, 0)
	command.Args = append(command.Args, donePrefix+c.Fingerprint)
	return command
}

// finished reports whether the command's reply shows that c has ended as it asked.
func finished(c *idempotency.Claim, command *Command) bool {
	if command.plain() {
		return command.Reply == "OK"
	}
	r, _ := read(command) // a record of unknown format is neither done nor this token's
	if c.State == idempotency.Done {
		return r.done
	}
	return r.token == 0 || r.token != c.Token
}
