apiVersion: v1
kind: Service
metadata: {name: worker}
spec:
  selector: {app: worker}
  ports: [{port: 50051}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: worker}
spec:
  selector: {matchLabels: {app: worker}}
  template:
    metadata: {labels: {app: worker}}
    spec:
      terminationGracePeriodSeconds: 1
      containers:
        - name: worker
          image: midplan-zoo:dev
          command: [python3, /zoo/worker.py, serve]
          readinessProbe: {tcpSocket: {port: 50051}, periodSeconds: 2}
          livenessProbe:
            {grpc: {port: 50051}, initialDelaySeconds: 10, periodSeconds: 3, timeoutSeconds: 3}
