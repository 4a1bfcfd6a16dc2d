package main

import (
	"context"
	"fmt"
	"log"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/idempotency/idempotency"
)

var retryDelay = 10 * time.Second

type consumer struct {
	client *kgo.Client
	handle func(context.Context, []order) (int, error)
	park   func(context.Context, order, error) error
}

// consume polls until ctx ends, and finishes the poll that it has begun.
func (c consumer) consume(ctx context.Context, brokers []string) (err error) {
	c.client, err = kgo.NewClient(
		kgo.SeedBrokers(brokers...),
		kgo.ConsumerGroup(group),
		kgo.ConsumeTopics(topic),
		kgo.DisableAutoCommit(),                      // it would commit past a failed record
		kgo.BlockRebalanceOnPoll(),                   // a partition stays ours until its poll is settled
		kgo.FetchIsolationLevel(kgo.ReadCommitted()), // leave out what a producer aborted
		kgo.FetchMaxWait(time.Second),                // a resumed partition waits for the fetch under way
	)
	if err != nil {
		return err
	}
	defer c.client.CloseAllowingRebalance()
	if err := c.client.Ping(ctx); err != nil {
		return fmt.Errorf("reaching Kafka: %w", err)
	}
	for ctx.Err() == nil {
		fetches := c.client.PollRecords(ctx, 500)
		if err := fetches.Err(); err != nil && ctx.Err() == nil {
			log.Printf("fetching: %v", err)
		}
		c.settle(context.WithoutCancel(ctx), fetches.Records())
		c.client.AllowRebalance()
	}
	return nil
}

// settle writes a poll's partitions, and commits each as far as it got.
func (c consumer) settle(ctx context.Context, records []*kgo.Record) {
	partitions := map[int32][]order{}
	for _, r := range records {
		partitions[r.Partition] = append(partitions[r.Partition], decode(r))
	}
	batches := slices.Collect(maps.Values(partitions))
	finished := make([]int, len(batches))
	var running sync.WaitGroup
	slots := make(chan struct{}, workers)
	for i, orders := range batches {
		slots <- struct{}{}
		running.Go(func() {
			finished[i] = c.write(ctx, orders)
			<-slots
		})
	}
	running.Wait()

	var last []*kgo.Record
	for i, orders := range batches {
		n := finished[i]
		if n > 0 {
			last = append(last, orders[n-1].record)
		}
		if n < len(orders) {
			c.retryFrom(orders[n].record)
		}
	}
	ctx, cancel := context.WithTimeout(ctx, 10*time.Second)
	defer cancel()
	if err := c.client.CommitRecords(ctx, last...); err != nil {
		log.Printf("committing: %v", err) // if the records come again, they are skipped
	}
}

// write returns how many leading orders of one partition are written, skipped or parked.
func (c consumer) write(ctx context.Context, orders []order) (finished int) {
	ctx, cancel := context.WithTimeout(ctx, 30*time.Second)
	defer cancel()
	for finished < len(orders) {
		n, err := c.handle(ctx, orders[finished:])
		if finished += n; idempotency.Permanent(err) {
			if err = c.park(ctx, orders[finished], err); err == nil {
				finished++
			}
		}
		if err != nil {
			r := orders[finished].record
			log.Printf("partition %d: will retry offset %d: %v", r.Partition, r.Offset, err)
			break
		}
	}
	return finished
}

// retryFrom has r's partition read again from r after a pause. The others go on.
func (c consumer) retryFrom(r *kgo.Record) {
	partition := map[string][]int32{r.Topic: {r.Partition}}
	c.client.PauseFetchPartitions(partition)
	c.client.SetOffsets(map[string]map[int32]kgo.EpochOffset{r.Topic: {r.Partition: {Epoch: r.LeaderEpoch, Offset: r.Offset}}})
	time.AfterFunc(retryDelay, func() { c.client.ResumeFetchPartitions(partition) })
}
