# The one-line fix. It cures a death that closes the socket, but not a silent one.
version: 1
name: fail-fast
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
