// This file is the one to copy: a gRPC client whose calls end however the worker dies.
package main

import (
	"context"
	"fmt"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/keepalive"
)

// With waitForReady off, a call to a killed worker fails instead of waiting for its return.
// Only Plan is retried, because Apply has side effects.
const serviceConfig = `{
  "methodConfig": [{
    "name": [{"service": "example.Worker", "method": "Plan"}],
    "waitForReady": false,
    "retryPolicy": {
      "maxAttempts": 4,
      "initialBackoff": "0.01s",
      "maxBackoff": "0.01s",
      "backoffMultiplier": 1,
      "retryableStatusCodes": ["UNAVAILABLE"]
    }
  }]
}`

// Dial opens a channel to one worker pod. Pass your transport credentials among the options.
func Dial(address string, options ...grpc.DialOption) (*grpc.ClientConn, error) {
	guards := []grpc.DialOption{
		grpc.WithDefaultServiceConfig(serviceConfig),
		// Pings find a frozen or cut-off worker. The worker must allow them this often.
		grpc.WithKeepaliveParams(keepalive.ClientParameters{
			Time:    10 * time.Second,
			Timeout: 20 * time.Second,
		}),
		// A retry reconnects first, and MinConnectTimeout bounds that. If Backoff is left out
		// it is zero, and the client reconnects in a busy loop.
		grpc.WithConnectParams(grpc.ConnectParams{
			Backoff:           backoff.DefaultConfig,
			MinConnectTimeout: 5 * time.Second,
		}),
		grpc.WithNoProxy(), // HTTPS_PROXY would otherwise capture a pod IP.
	}
	return grpc.NewClient(address, append(guards, options...)...)
}

// CheckHealth waits for a new worker to listen, so that later calls can fail fast without
// racing its start. It is the only call that waits for ready. Run it through Call, which bounds it.
func CheckHealth(ctx context.Context, conn *grpc.ClientConn) error {
	request := &grpc_health_v1.HealthCheckRequest{}
	reply, err := grpc_health_v1.NewHealthClient(conn).Check(ctx, request, grpc.WaitForReady(true))
	if err != nil {
		return err
	}
	if reply.Status != grpc_health_v1.HealthCheckResponse_SERVING {
		return fmt.Errorf("the worker reports %s", reply.Status)
	}
	return nil
}

// Call runs one RPC until it returns, the timeout passes or the pod goes. A stuck handler still
// answers pings, so only the timeout ends its call.
//
// Make pod with context.WithCancelCause, and cancel it from your pod informer's handler.
// Return Call's error from Reconcile, so that the object is requeued.
func Call(ctx, pod context.Context, timeout time.Duration, rpc func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	stopWatching := context.AfterFunc(pod, cancel)
	defer stopWatching()

	err := rpc(ctx)
	if err != nil && pod.Err() != nil {
		return fmt.Errorf("%w: %w", context.Cause(pod), err)
	}
	return err
}
