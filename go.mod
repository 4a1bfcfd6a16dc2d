module github.com/idempotency/idempotency

go 1.25
