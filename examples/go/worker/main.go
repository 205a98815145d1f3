// This program is a worker to kill. Copy its two keepalive options into your own server.
package main

import (
	"context"
	"flag"
	"fmt"
	"log"
	"net"
	"os"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/health"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/emptypb"
	"google.golang.org/protobuf/types/known/wrapperspb"
)

var keepaliveOptions = []grpc.ServerOption{
	// By default a server allows one ping in 5 minutes, and hangs up on a client that sends more.
	grpc.KeepaliveEnforcementPolicy(keepalive.EnforcementPolicy{MinTime: 5 * time.Second}),
	// The server's own pings cancel a handler whose client has gone silent.
	grpc.KeepaliveParams(keepalive.ServerParameters{Time: 10 * time.Second, Timeout: 20 * time.Second}),
}

func main() {
	address := flag.String("address", "127.0.0.1:50051", "where to listen")
	useKeepalive := flag.Bool("keepalive", true, "false keeps grpc-go's defaults for pings")
	flag.Parse()

	var options []grpc.ServerOption
	if *useKeepalive {
		options = keepaliveOptions
	}
	server := grpc.NewServer(options...)
	grpc_health_v1.RegisterHealthServer(server, health.NewServer())
	// protoc would generate this description from a .proto file.
	server.RegisterService(&grpc.ServiceDesc{
		ServiceName: "example.Worker",
		Methods:     []grpc.MethodDesc{{MethodName: "Plan", Handler: work}, {MethodName: "Apply", Handler: work}},
	}, nil)

	listener, err := net.Listen("tcp", *address)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println("listening as process", os.Getpid())
	log.Fatal(server.Serve(listener))
}

// work handles both methods. The request is a duration to work for, "stuck" or "unavailable".
func work(_ any, ctx context.Context, decode func(any) error, _ grpc.UnaryServerInterceptor) (any, error) {
	var request wrapperspb.StringValue
	if err := decode(&request); err != nil {
		return nil, err
	}
	fmt.Println("handler began")
	switch request.Value {
	case "stuck":
		select {}
	case "unavailable":
		return nil, status.Error(codes.Unavailable, "as requested")
	}
	duration, err := time.ParseDuration(request.Value)
	if err != nil {
		return nil, status.Error(codes.InvalidArgument, err.Error())
	}
	select {
	case <-time.After(duration):
		fmt.Println("handler finished")
		return &emptypb.Empty{}, nil
	case <-ctx.Done():
		fmt.Println("handler cancelled")
		return nil, ctx.Err()
	}
}
