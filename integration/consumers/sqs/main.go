// Command sqs is a Lambda function that handles each message of an SQS queue once,
// standard or FIFO. It has not been run on AWS; see docs/sqs.md.
package main

import (
	"cmp"
	"context"
	"fmt"
	"log"
	"os"
	"time"

	"github.com/aws/aws-lambda-go/events"
	"github.com/aws/aws-lambda-go/lambda"
	"github.com/redis/go-redis/v9"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/redisstore"
)

func main() {
	store, err := openStore(os.Getenv("REDIS_URL"))
	if err != nil {
		log.Fatalf("opening the store at REDIS_URL: %v", err)
	}
	partial := os.Getenv("REPORT_BATCH_ITEM_FAILURES") == "true"
	lambda.Start(newFunction(newGuard(store), charge, partial))
}

func charge(_ context.Context, m events.SQSMessage) error {
	_, err := fmt.Printf("charged %s\n", m.Body)
	return err
}

func openStore(url string) (*redisstore.Store, error) {
	options, err := redis.ParseURL(url)
	if err != nil {
		return nil, err
	}
	options.PoolSize, options.ContextTimeoutEnabled = 4, true // an instance has one batch at a time
	ctx, cancel := context.WithTimeout(context.Background(), 5*time.Second)
	defer cancel()
	const longestRetention = 14 * 24 * time.Hour // of an SQS queue
	return redisstore.New(ctx, redisstore.GoRedis(redis.NewClient(options)), "billing", &redisstore.Options{TTL: longestRetention})
}

// newGuard sets no MaxAttempts, as the queue's redrive policy does that job.
func newGuard(store idempotency.Store) idempotency.Guard[events.SQSMessage] {
	return idempotency.Guard[events.SQSMessage]{
		Store:       store,
		Key:         key,
		Fingerprint: func(m events.SQSMessage) string { return idempotency.Digest([]byte(m.Body)) },
		Observe: func(_ context.Context, e idempotency.Event) {
			if e.Err != nil {
				log.Printf("message %s: %s: %v", e.Key, e.Outcome, e.Err)
			}
		},
	}
}

// key prefers the producer's id, since a second send or a redrive gets a new MessageId.
func key(m events.SQSMessage) string {
	var id string
	if value := m.MessageAttributes["id"].StringValue; value != nil {
		id = *value
	}
	return cmp.Or(idempotency.Join("producer", id), idempotency.Join("sqs", m.MessageId))
}
