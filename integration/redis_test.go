package integration

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/redis/rueidis"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/integration/internal/servers"
	"github.com/idempotency/idempotency/redisstore"
)

// eachRedisClient runs a subtest for each client of a single server.
func eachRedisClient(t *testing.T, test func(*testing.T, backend)) {
	each(t, test, "go-redis", "rueidis")
}

// redisAdmin runs a command on a connection of its own.
func redisAdmin(t *testing.T, server *servers.Server, words ...any) {
	t.Helper()
	rdb := redis.NewClient(&redis.Options{Addr: server.Addr})
	defer rdb.Close()
	noFault(t, rdb.Do(t.Context(), words...).Err())
}

type redisClientFunc func(context.Context, []redisstore.Command)

func (f redisClientFunc) Do(ctx context.Context, commands []redisstore.Command) { f(ctx, commands) }

// A redisDriver calls a store as a guard does, and describes the answers.
type redisDriver struct {
	t *testing.T
	*redisstore.Store
}

func driveRedis(t *testing.T, client redisstore.Client) redisDriver {
	t.Helper()
	store, err := redisstore.New(t.Context(), client, "billing", nil)
	noFault(t, err)
	return redisDriver{t, store}
}

// do takes the step "claim", "renew", "record" or "release" for all the ids in one call.
func (d redisDriver) do(step string, token int64, ids ...string) string {
	ctx, claims := d.t.Context(), make([]idempotency.Claim, len(ids))
	for i, id := range ids {
		claims[i] = idempotency.Claim{ID: id, Token: token, Add: 1}
		if step == "record" {
			claims[i].State, claims[i].Fingerprint = idempotency.Done, "print"
		}
	}
	switch step {
	case "claim":
		noFault(d.t, d.Claim(ctx, claims, time.Minute))
	case "renew":
		noFault(d.t, d.Renew(ctx, claims, time.Minute))
	default:
		noFault(d.t, d.Finish(ctx, claims))
	}
	answers := make([]string, len(ids))
	for i, c := range claims {
		answers[i] = [...]string{0: "free", idempotency.Acquired: fmt.Sprint("acquired:", c.Tally), idempotency.Running: "running",
			idempotency.Done: "done:" + c.Fingerprint, idempotency.Lost: "lost"}[c.State]
		if c.Err != nil {
			answers[i] = "failed"
		}
	}
	return strings.Join(answers, " ")
}

func (d redisDriver) want(want, step string, token int64, ids ...string) {
	d.t.Helper()
	wantEqual(d.t, fmt.Sprint(step, ids), d.do(step, token, ids...), want)
}

func TestOnlyNewIDsWaitOnAFullRedis(t *testing.T) {
	each(t, func(t *testing.T, b backend) {
		started, address := b.start(t)
		limit := func(bytes int) {
			for _, server := range started {
				redisAdmin(t, server, "CONFIG", "SET", "maxmemory-policy", "noeviction", "maxmemory", bytes)
			}
		}
		d := driveRedis(t, b.redisClient(t, address))
		d.do("claim", 1, "a", "b", "c", "old")
		d.do("record", 1, "old")
		limit(1)

		restarted := driveRedis(t, b.redisClient(t, address))
		restarted.want("failed done:print running", "claim", 2, "new", "old", "a")
		d.want("acquired:1 acquired:1 lost", "renew", 1, "a", "b", "new")
		d.want("acquired:1", "claim", 1, "a") // as after a lost reply
		d.want("done:print done:print", "record", 1, "a", "lapsed")
		d.want("free free", "release", 1, "b", "c")
		d.want("acquired:3", "claim", 3, "b")
		restarted.want("done:print running acquired:3 done:print", "claim", 2, "a", "b", "c", "lapsed")
		noFault(t, d.Remember(t.Context(), "c"))
		noFault(t, d.Forget(t.Context(), "old"))
		d.want("failed", "claim", 4, "old")
		if err := d.Remember(t.Context(), "new"); err == nil || !strings.Contains(err.Error(), "maxmemory") {
			t.Errorf("remembering a new id returned %v, want the server's refusal", err)
		}

		limit(0)
		d.want("acquired:1 acquired:1 done:", "claim", 4, "new", "old", "c")
	}, "go-redis", "rueidis", "go-redis-cluster")
}

func TestRedisRoundTrips(t *testing.T) {
	eachRedisClient(t, func(t *testing.T, b backend) {
		_, address := b.start(t)
		client, sent := b.redisClient(t, address), []string{}
		d := driveRedis(t, redisClientFunc(func(ctx context.Context, commands []redisstore.Command) {
			for _, c := range commands {
				sent = append(sent, c.Name[0])
			}
			client.Do(ctx, commands)
		}))
		other := driveRedis(t, client)
		step := func(commands, answer, step, id string) {
			t.Helper()
			sent = nil
			d.want(answer, step, 1, id)
			wantEqual(t, "commands to "+step+" "+id, strings.Join(sent, " "), commands)
		}
		step("SET", "acquired:1", "claim", "a")
		step("EVAL", "free", "release", "a")
		step("EVAL", "acquired:3", "claim", "a")
		step("SET", "done:print", "record", "a")
		step("SET", "done:print", "claim", "a")

		other.do("claim", 2, "b")
		step("SET EVAL", "running", "claim", "b")
		step("EVAL", "running", "claim", "b")
		other.do("release", 2, "b")
		noFault(t, other.Forget(t.Context(), "b"))
		step("EVAL", "acquired:1", "claim", "b")
	})
}

func TestNewNeedsExactlyTheACLThatItNames(t *testing.T) {
	const rules = "~idempotency:billing:* +get +set +del +pttl +eval"
	eachRedisClient(t, func(t *testing.T, b backend) {
		server := servers.For(t, servers.Redis, "--user", "admin", "on", "nopass", "~*", "+@all")
		client := b.redisClient(t, server.URL)
		admin := redis.NewClient(&redis.Options{Addr: server.Addr, Username: "admin", Password: "any"})
		defer admin.Close()
		allow := func(rules string) {
			noFault(t, admin.ACLSetUser(t.Context(), "default", strings.Fields("resetkeys -@all "+rules)...).Err())
		}
		for _, maxmemory := range []string{"0", "1"} {
			noFault(t, admin.ConfigSet(t.Context(), "maxmemory", maxmemory).Err())
			for rule := range strings.FieldsSeq(rules) {
				allow(strings.Replace(rules, rule, "", 1))
				wantRefusal(t, rules, func(ctx context.Context) error {
					_, err := redisstore.New(ctx, client, "billing", nil)
					return err
				})
			}
			noFault(t, admin.FlushAll(t.Context()).Err())
			allow(rules)
			driveRedis(t, client)
			wantEqual(t, "test records left", admin.DBSize(t.Context()).Val(), 0)
		}
	})
}

// A wrappingHook passes every error of go-redis through a function.
type wrappingHook func(error) error

func (h wrappingHook) wrap(err error) error {
	if err == nil {
		return nil
	}
	return h(err)
}

func (wrappingHook) DialHook(next redis.DialHook) redis.DialHook { return next }

func (h wrappingHook) ProcessHook(next redis.ProcessHook) redis.ProcessHook {
	return func(ctx context.Context, cmd redis.Cmder) error { return h.wrap(next(ctx, cmd)) }
}

func (h wrappingHook) ProcessPipelineHook(next redis.ProcessPipelineHook) redis.ProcessPipelineHook {
	return func(ctx context.Context, cmds []redis.Cmder) error {
		err := next(ctx, cmds)
		for _, cmd := range cmds {
			cmd.SetErr(h.wrap(cmd.Err()))
		}
		return h.wrap(err)
	}
}

func TestGoRedisHookThatWrapsErrors(t *testing.T) {
	for name, hook := range map[string]wrappingHook{
		"once":         func(err error) error { return fmt.Errorf("cache: %w", err) },
		"with another": func(err error) error { return fmt.Errorf("app: %w", errors.Join(errors.New("cache"), err)) },
	} {
		t.Run(name, func(t *testing.T) {
			server := servers.For(t, servers.Redis)
			rdb := redis.NewClient(&redis.Options{Addr: server.Addr})
			defer rdb.Close()
			rdb.AddHook(hook)
			d := driveRedis(t, redisstore.GoRedis(rdb))
			wantSeen(t, d, "a", false)
			d.want("acquired:1", "claim", 1, "a")
			d.want("acquired:1 running acquired:1", "claim", 2, "b", "a", "c")
			d.want("free free", "release", 2, "unknown", "b")
			redisAdmin(t, server, "CONFIG", "SET", "maxmemory", 1)
			d.want("failed running", "claim", 2, "new", "a")
		})
	}
}

func TestUnansweredRedisCommandFails(t *testing.T) {
	eachRedisClient(t, func(t *testing.T, b backend) {
		_, address := b.start(t)
		client, mute := b.redisClient(t, address), false
		d := driveRedis(t, redisClientFunc(func(ctx context.Context, commands []redisstore.Command) {
			if !mute {
				client.Do(ctx, commands)
			}
		}))
		d.do("claim", 1, "a")
		mute = true
		for _, step := range []string{"claim", "renew", "record", "release"} {
			d.want("failed failed", step, 1, "a", "b")
		}
		_, err := d.Seen(t.Context(), "a")
		for _, err := range []error{err, d.Remember(t.Context(), "a"), d.Forget(t.Context(), "a")} {
			if err == nil || !strings.Contains(err.Error(), "unanswered") {
				t.Errorf("got the error %v, want one about the missing answer", err)
			}
		}
	})
}

// The address moves to the new primary, as a DNS name does, and the old one keeps its connections.
func TestRedisFailoverLeavesTheOldPrimary(t *testing.T) {
	type dialer func(context.Context) (net.Conn, error)
	for name, connect := range map[string]func(*testing.T, string, dialer) redisstore.Client{
		"go-redis": func(t *testing.T, addr string, dial dialer) redisstore.Client {
			rdb := redis.NewClient(&redis.Options{Addr: addr, Dialer: func(ctx context.Context, _, _ string) (net.Conn, error) { return dial(ctx) }})
			t.Cleanup(func() { _ = rdb.Close() })
			return redisstore.GoRedis(rdb)
		},
		"rueidis": func(t *testing.T, addr string, dial dialer) redisstore.Client {
			c, err := rueidis.NewClient(rueidis.ClientOption{InitAddress: []string{addr}, DisableCache: true, PipelineMultiplex: 2,
				DialCtxFn: func(ctx context.Context, _ string, _ *net.Dialer, _ *tls.Config) (net.Conn, error) { return dial(ctx) }})
			noFault(t, err)
			t.Cleanup(c.Close)
			return rueidisClient{c}
		},
	} {
		for _, c := range []struct {
			step, want string
			ids        []string
		}{
			{"claim", "acquired:1", []string{"a"}},
			{"renew", "acquired:1", []string{"a"}},
			{"record", "done:print done:print", []string{"a", "b"}},
			{"renew", "lost acquired:1", []string{"unknown", "a"}}, // the first script has nothing to write
			{"renew", "acquired:1", []string{"later"}},             // the old primary would call it lost
		} {
			t.Run(fmt.Sprint(name, " ", c.step, c.ids), func(t *testing.T) {
				old, promoted := servers.For(t, servers.Redis), servers.For(t, servers.Redis)
				var primary atomic.Pointer[servers.Server]
				primary.Store(old)
				dial := func(ctx context.Context) (net.Conn, error) {
					return new(net.Dialer).DialContext(ctx, "tcp", primary.Load().Addr)
				}
				d := driveRedis(t, connect(t, old.Addr, dial))
				for range 20 { // opens each of the client's connections
					d.do("claim", 1, "a", "b")
				}
				primary.Store(promoted)
				driveRedis(t, connect(t, promoted.Addr, dial)).do("claim", 1, "a", "b", "later")
				redisAdmin(t, promoted, "ACL", "SETUSER", "default", "-psync", "-sync") // the old primary stays behind
				host, port, _ := net.SplitHostPort(promoted.Addr)
				redisAdmin(t, old, "REPLICAOF", host, port)

				inARow := 0
				awaitCondition(t, "the new primary to get every call", func() bool {
					for ; inARow < 50; inARow++ {
						if got := d.do(c.step, 1, c.ids...); strings.Contains(got, "failed") {
							inARow = 0
							return false
						} else if got != c.want {
							t.Fatalf("the answer was %q, want %q", got, c.want)
						}
					}
					return true
				})
			})
		}
	}
}
