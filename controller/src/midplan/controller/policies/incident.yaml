# The incident: when the runner dies, the retry waits for a channel that will never be ready.
version: 1
name: incident
serviceConfig:
  methodConfig:
    - name: [{service: midplan.proto.v1.Runner}]
      waitForReady: true
      retryPolicy:
        maxAttempts: 4
        initialBackoff: 0.01s
        maxBackoff: 0.01s
        backoffMultiplier: 1
        retryableStatusCodes: [UNAVAILABLE]
