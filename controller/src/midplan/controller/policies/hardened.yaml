# Every call ends, however the runner dies.
version: 1
name: hardened
serviceConfig:
  methodConfig:
    - name: [{service: midplan.proto.v1.Runner}]
      waitForReady: false
      retryPolicy:
        maxAttempts: 4
        # A call to a dead pod fails only after every back-off, so they are as short as is safe.
        # gRPC core can round 1 ms down to 0, and then it never starts the retry.
        initialBackoff: 0.002s
        maxBackoff: 0.002s
        backoffMultiplier: 1
        retryableStatusCodes: [UNAVAILABLE]
    # A method's entry inherits nothing, so gRPC never sends an Apply twice.
    - name: [{service: midplan.proto.v1.Runner, method: Apply}]
      waitForReady: false
keepalive: {time: 10s, timeout: 20s}
connectTimeout: 5s
deadlines:
  Upload: 5m
  Init: 15m
  Plan: 1h
  Apply: 2h
  ForceUnlock: 2m
podWatch: true
