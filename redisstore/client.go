package redisstore

import (
	"context"
	"fmt"
)

// A Client sends commands to Redis. [GoRedis] makes one of a go-redis client;
// docs/stores.md has one for rueidis.
type Client interface {
	// Do sends the commands, in one pipeline if it can, and sets Reply, Null or
	// Err in each. Their order does not matter, and they may be sent twice.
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
	return clientFunc(func(ctx context.Context, commands []Command) {
		if len(commands) == 1 { // a pipeline of one costs a tenth more
			commands[0].setResult(client.Do(ctx, commands[0].words(nil)...).Result())
			return
		}
		pipe := client.Pipeline()
		results := make([]R, len(commands))
		var words []any
		for i := range commands {
			words = commands[i].words(words)
			results[i] = pipe.Do(ctx, words...)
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

// words shares what it can with the last command's, as each new one is an allocation.
func (c *Command) words(last []any) []any {
	words := make([]any, 0, len(c.Name)+1+len(c.Args))
	for _, part := range [...][]string{c.Name, {c.Key}, c.Args} {
		for _, word := range part {
			if i := len(words); i < len(last) && last[i] == word {
				words = append(words, last[i])
			} else {
				words = append(words, word)
			}
		}
	}
	return words
}

func isNull(err error) bool { return err != nil && err.Error() == "redis: nil" }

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

type clientFunc func(context.Context, []Command)

func (f clientFunc) Do(ctx context.Context, commands []Command) { f(ctx, commands) }
