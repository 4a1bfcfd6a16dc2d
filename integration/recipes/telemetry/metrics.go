package main

import (
	"cmp"
	"context"
	"log"
	"net"
	"net/http"
	"os"
	"time"

	"github.com/prometheus/client_golang/prometheus/promhttp"
	"go.opentelemetry.io/otel/exporters/prometheus"
	"go.opentelemetry.io/otel/sdk/metric"

	"github.com/idempotency/idempotency"
)

// serveMetrics returns a Guard.Observe, and serves its metrics to Prometheus
// until the process ends. Call it once.
func serveMetrics(consumer string) (func(context.Context, idempotency.Event), error) {
	exporter, err := prometheus.New(prometheus.WithoutScopeInfo())
	if err != nil {
		return nil, err
	}
	listener, err := net.Listen("tcp", cmp.Or(os.Getenv("METRICS_ADDR"), "localhost:9464"))
	if err != nil {
		return nil, err
	}
	log.Printf("metrics are at http://%s/metrics", listener.Addr())
	server := http.Server{Handler: promhttp.Handler(), ReadHeaderTimeout: 10 * time.Second}
	go func() { log.Printf("serving metrics: %v", server.Serve(listener)) }()
	return newObserver(metric.NewMeterProvider(metric.WithReader(exporter)), consumer)
}
