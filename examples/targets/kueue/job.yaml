apiVersion: batch/v1
kind: Job
metadata:
  name: demo
  labels: {kueue.x-k8s.io/queue-name: jobs}
spec:
  template:
    spec:
      restartPolicy: Never
      containers:
        - name: work
          image: python:3.13-slim
          command: [sh, -c, "trap 'exit 143' TERM; echo working; sleep 10 & wait"]
          resources:
            requests: {cpu: 100m}
