package integration

import (
	"context"

	"github.com/redis/rueidis"

	"github.com/idempotency/idempotency/redisstore"
)

type rueidisClient struct{ rueidis.Client }

func (c rueidisClient) Do(ctx context.Context, commands []redisstore.Command) {
	built := make(rueidis.Commands, len(commands))
	for i, cmd := range commands {
		built[i] = c.B().Arbitrary(cmd.Name...).Keys(cmd.Key).Args(cmd.Args...).Build()
	}
	for i, result := range c.DoMulti(ctx, built...) {
		cmd := &commands[i]
		if cmd.Reply, cmd.Err = result.ToString(); rueidis.IsRedisNil(cmd.Err) {
			cmd.Null, cmd.Err = true, nil
		}
	}
}
