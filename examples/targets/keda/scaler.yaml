# The scaler that KEDA calls, and the Deployment that it scales.
apiVersion: v1
kind: Service
metadata: {name: scaler}
spec:
  selector: {app: scaler}
  ports: [{port: 50051}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: scaler}
spec:
  selector: {matchLabels: {app: scaler}}
  template:
    metadata: {labels: {app: scaler}}
    spec:
      containers:
        - name: scaler
          image: example-scaler:dev
          readinessProbe: {tcpSocket: {port: 50051}, periodSeconds: 1}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: app}
spec:
  replicas: 0
  selector: {matchLabels: {app: app}}
  template:
    metadata: {labels: {app: app}}
    spec:
      containers: [{name: app, image: "example-scaler:dev"}]
