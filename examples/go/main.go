// This program makes one call through client.go, under one of midplan's four policies.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"math"
	"os"
	"os/signal"
	"strings"
	"syscall"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/emptypb"
	"google.golang.org/protobuf/types/known/wrapperspb"
)

const never = time.Duration(math.MaxInt64)

// A policy takes guards away from client.go. Its dial options override those in Dial.
type policy struct {
	options  []grpc.DialOption
	deadline time.Duration
	podWatch bool
}

var (
	waitForReady = grpc.WithDefaultServiceConfig(
		strings.Replace(serviceConfig, `"waitForReady": false`, `"waitForReady": true`, 1))
	noKeepalive = grpc.WithKeepaliveParams(keepalive.ClientParameters{Time: never})
	// These are the values that grpc-go uses when it is given none.
	defaultConnectParams = grpc.WithConnectParams(
		grpc.ConnectParams{Backoff: backoff.DefaultConfig, MinConnectTimeout: 20 * time.Second})

	policies = map[string]policy{
		"incident":  {options: []grpc.DialOption{waitForReady, noKeepalive, defaultConnectParams}, deadline: never},
		"fail-fast": {options: []grpc.DialOption{noKeepalive, defaultConnectParams}, deadline: never},
		"keepalive": {deadline: never},
		"hardened":  {deadline: 50 * time.Second, podWatch: true},
	}
)

func main() {
	address := flag.String("address", "127.0.0.1:50051", "the worker's address")
	name := flag.String("policy", "hardened", "incident, fail-fast, keepalive or hardened")
	method := flag.String("method", "Plan", "Plan or Apply")
	work := flag.String("work", "20s", "how long the worker takes, or the word stuck or unavailable")
	flag.Parse()
	chosen, known := policies[*name]
	if !known {
		log.Fatalf("unknown policy %q. Choose incident, fail-fast, keepalive or hardened", *name)
	}

	conn, err := Dial(*address, append(chosen.options, grpc.WithTransportCredentials(insecure.NewCredentials()))...)
	if err != nil {
		log.Fatal(err)
	}
	defer conn.Close()
	pod := watchPod(chosen.podWatch)

	run("Check", pod, 30*time.Second, func(ctx context.Context) error {
		return CheckHealth(ctx, conn)
	})
	run(*method, pod, chosen.deadline, func(ctx context.Context) error {
		// A generated stub would make this same call.
		return conn.Invoke(ctx, "/example.Worker/"+*method, wrapperspb.String(*work), &emptypb.Empty{})
	})
}

// run prints how one call ended, and exits if the call failed.
func run(method string, pod context.Context, timeout time.Duration, rpc func(context.Context) error) {
	fmt.Println(method, "began")
	began := time.Now()
	err := Call(context.Background(), pod, timeout, rpc)
	fmt.Printf("%s ended with %s after %.1f s\n", method, status.Code(err), time.Since(began).Seconds())
	if err != nil {
		log.Fatal(err)
	}
}

// watchPod stands in for a pod informer: SIGUSR1 means that the pod was deleted.
func watchPod(enabled bool) context.Context {
	pod, podGone := context.WithCancelCause(context.Background())
	deleted := make(chan os.Signal, 1)
	signal.Notify(deleted, syscall.SIGUSR1)
	go func() {
		<-deleted
		fmt.Println("the pod was deleted")
		if enabled {
			podGone(errors.New("the pod was deleted"))
		}
	}()
	return pod
}
