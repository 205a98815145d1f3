// The test builds this file together with examples/go. It adds the clients that serve as controls.
package main

import (
	"context"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/keepalive"
)

func init() {
	controls := map[string]grpc.DialOption{
		"check-fails-fast":        grpc.WithUnaryInterceptor(dropCallOptions),
		"zero-backoff":            grpc.WithConnectParams(grpc.ConnectParams{MinConnectTimeout: 5 * time.Second}),
		"default-connect-timeout": defaultConnectParams,
		"wait-by-default":         grpc.WithDefaultCallOptions(grpc.WaitForReady(true)),
		"fast-pings":              grpc.WithKeepaliveParams(keepalive.ClientParameters{Time: time.Second, Timeout: time.Second}),
	}
	for name, option := range controls {
		policies[name] = policy{options: []grpc.DialOption{option}, deadline: never}
	}
}

// dropCallOptions takes WaitForReady(true) away from the health check.
func dropCallOptions(ctx context.Context, method string, request, reply any, conn *grpc.ClientConn,
	invoke grpc.UnaryInvoker, _ ...grpc.CallOption) error {
	return invoke(ctx, method, request, reply, conn)
}
