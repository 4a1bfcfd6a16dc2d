package redisstore

import (
	"context"
	"fmt"
	"slices"
)

// A Client sends commands to Redis. [GoRedis] makes one of a go-redis client;
// docs/stores.md has one for rueidis.
type Client interface {
	// Do sends the commands, in one pipeline if it can, and sets Reply, Null or
	// Err in each. Their order does not matter, and they may be sent twice. A
	// command that is left with none of the three has failed.
	Do(ctx context.Context, commands []Command)
}

// A Command has one key, so it suits a single node and a cluster alike. On the
// wire it is Name, Key and Args, in that order.
type Command struct {
	Name []string // the words before the key, such as "GET", or "EVAL", a script and "1"
	Key  string
	Args []string

	Reply string // every reply is a string or null
	Null  bool
	Err   error // not for a null reply
}

// GoRedis adapts a go-redis v9 Client, ClusterClient, Ring or UniversalClient.
// The type parameters, which Go infers, spare this module the import.
func GoRedis[C interface {
	Do(context.Context, ...any) R
	Pipeline() P
}, P interface {
	Do(context.Context, ...any) R
	Exec(context.Context) ([]X, error)
}, R interface{ Result() (any, error) }, X any](client C) Client {
	return goRedis(func(ctx context.Context, commands []Command) {
		if len(commands) == 0 {
			return
		}
		words := wordsOf(commands)
		if len(commands) == 1 { // a pipeline of one costs a tenth more
			commands[0].setResult(client.Do(ctx, words...).Result())
			return
		}
		pipe := client.Pipeline()
		results := make([]R, len(commands))
		for i := range commands {
			n := commands[i].length()
			results[i], words = pipe.Do(ctx, words[:n:n]...), words[n:]
		}
		_, pipeErr := pipe.Exec(ctx)
		for i, result := range results {
			value, err := result.Result()
			if value == nil && err == nil && !isNull(pipeErr) {
				err = pipeErr
			}
			commands[i].setResult(value, err)
		}
	})
}

func (c *Command) length() int { return len(c.Name) + 1 + len(c.Args) }

// wordsOf returns the words of all the commands. Each new one is an allocation, so
// a command shares what it can with the one before.
func wordsOf(commands []Command) []any {
	words := make([]any, 0, len(commands)*commands[0].length())
	var last []any
	for i := range commands {
		c, start := &commands[i], len(words)
		for _, part := range [...][]string{c.Name, {c.Key}, c.Args} {
			for _, word := range part {
				if at := len(words) - start; at < len(last) && last[at] == word {
					words = append(words, last[at])
				} else {
					words = append(words, word)
				}
			}
		}
		last = words[start:]
	}
	return words
}

// isNull is errors.Is(err, redis.Nil) without the import. A hook may have wrapped it.
func isNull(err error) bool {
	switch err := err.(type) { //nolint:errorlint // this is the walk down the chain
	case nil:
		return false
	case interface{ Unwrap() error }:
		return isNull(err.Unwrap())
	case interface{ Unwrap() []error }:
		return slices.ContainsFunc(err.Unwrap(), isNull)
	}
	return err.Error() == "redis: nil"
}

func (c *Command) setResult(value any, err error) {
	switch reply, ok := value.(string); {
	case ok:
		c.Reply = reply
	case isNull(err):
		c.Null = true
	case err != nil:
		c.Err = err
	default:
		c.Err = fmt.Errorf("unexpected reply of type %T", value)
	}
}

type goRedis func(context.Context, []Command)

func (f goRedis) Do(ctx context.Context, commands []Command) { f(ctx, commands) }
