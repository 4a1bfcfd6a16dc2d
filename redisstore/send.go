package redisstore

import (
	"context"
	"errors"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/idempotency/idempotency/internal/detach"
	"github.com/idempotency/idempotency/internal/group"
)

var errUnanswered = errors.New("the client left a command unanswered; it must set Reply, Null or Err")

// plain reports whether c is no script.
func (c *Command) plain() bool { return len(c.Name) == 1 }

// refused reports whether the server answered c with an error that has these words.
// Clients share no error types, and may add words of their own.
func (c *Command) refused(words string) bool {
	return c.Err != nil && strings.Contains(c.Err.Error(), words)
}

// send leaves an answer or an error in each command.
func (s *Store) send(ctx context.Context, commands []Command) {
	if group.Resent(ctx) && s.checks.Allow(10*time.Second) {
		s.checkIdle(ctx)
	}
	s.client.Do(ctx, commands)
	for i := range commands {
		switch c := &commands[i]; {
		case c.Err == nil && !c.Null && c.Reply == "":
			c.Err = errUnanswered
		case c.refused("READONLY "):
			s.hangUp(ctx, c.Key)
		}
	}
}

// checkIdle gives a command to each of the client's idle connections. If a firewall
// has dropped them, they then time out together, and not one for each retry.
// The keys differ so as to reach every shard, and pipelines may have a pool of their own.
func (s *Store) checkIdle(ctx context.Context) {
	for i := range 128 {
		commands := slices.Repeat([]Command{{Name: get, Key: s.key(strconv.Itoa(i))}}, 1+i%2)
		detach.Go(func() error {
			ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), 5*time.Second)
			defer cancel()
			s.client.Do(ctx, commands)
			return nil
		})
	}
}

// hangUp has the server close a connection. After a failover the address leads to
// the new primary, but rueidis would stay connected to the old one for good.
func (s *Store) hangUp(ctx context.Context, key string) {
	if _, ok := s.client.(goRedis); ok { // it has closed that connection itself
		return
	}
	// The client picks the connection, and may pick a sound one: so not too often.
	if s.quits.Allow(20 * time.Millisecond) {
		s.client.Do(ctx, []Command{{Name: []string{"QUIT"}, Key: key}}) // any user may, and the key is ignored
	}
}

// followUp replaces each command for which next has another, and sends those together.
func (s *Store) followUp(ctx context.Context, commands []Command, next func(i int) (Command, bool)) {
	var places []int
	var others []Command
	for i := range commands {
		if other, ok := next(i); ok {
			places, others = append(places, i), append(others, other)
		}
	}
	if len(others) > 0 {
		s.send(ctx, others)
	}
	for n, i := range places {
		commands[i] = others[n]
	}
}

// whenFull follows up the commands that a server at maxmemory has refused. The refusal
// stands for an id that has no record.
func (s *Store) whenFull(ctx context.Context, commands []Command, script func(i int) (Command, bool)) {
	refusals := map[int]error{}
	s.followUp(ctx, commands, func(i int) (Command, bool) {
		if !commands[i].refused("OOM command not allowed") {
			return Command{}, false
		}
		refusals[i] = commands[i].Err
		return script(i)
	})
	for i, err := range refusals {
		if commands[i].Null {
			commands[i].Err = err
		}
	}
}
