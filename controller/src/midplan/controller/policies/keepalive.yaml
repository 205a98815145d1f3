# Pings find a frozen or cut-off runner. A stuck handler answers them, and still hangs its call.
version: 1
name: keepalive
serviceConfig:
  methodConfig:
    - name: [{service: midplan.proto.v1.Runner}]
      waitForReady: false
      retryPolicy:
        maxAttempts: 4
        initialBackoff: 0.01s
        maxBackoff: 0.01s
        backoffMultiplier: 1
        retryableStatusCodes: [UNAVAILABLE]
keepalive: {time: 10s, timeout: 20s}
connectTimeout: 5s
