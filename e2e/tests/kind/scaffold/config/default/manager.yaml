apiVersion: v1
kind: Namespace
metadata:
  name: system
  labels: {app.kubernetes.io/name: scaffold, control-plane: controller-manager}
---
apiVersion: v1
kind: Service
metadata:
  name: controller-manager-metrics-service
  namespace: system
  labels: {app.kubernetes.io/name: scaffold, control-plane: controller-manager}
spec:
  selector: {app.kubernetes.io/name: scaffold, control-plane: controller-manager}
  ports: [{name: https, port: 8443, targetPort: 8443}]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: controller-manager
  namespace: system
  labels: {app.kubernetes.io/name: scaffold, control-plane: controller-manager}
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: scaffold, control-plane: controller-manager}
  template:
    metadata:
      labels: {app.kubernetes.io/name: scaffold, control-plane: controller-manager}
      annotations: {kubectl.kubernetes.io/default-container: manager}
    spec:
      serviceAccountName: controller-manager
      terminationGracePeriodSeconds: 10
      securityContext: {runAsNonRoot: true}
      volumes: [{name: webhook-certs, secret: {secretName: webhook-server-cert}}]
      containers:
        - name: manager
          image: midplan-scaffold:dev
          command: [python3, -S, /scaffold/manager.py]
          args:
            - --metrics-bind-address=:8443
            - --leader-elect
            - --health-probe-bind-address=:8081
            - --webhook-cert-path=/tmp/k8s-webhook-server/serving-certs
          env: [{name: WORKER_IMAGE, value: "midplan-scaffold:dev"}]
          # As in the scaffold, the port of the metrics is not declared.
          ports:
            - {name: webhook-server, containerPort: 9443}
            - {name: health, containerPort: 8081}
          readinessProbe: {httpGet: {path: /readyz, port: 8081}, periodSeconds: 1}
          livenessProbe:
            httpGet: {path: /healthz, port: 8081}
            initialDelaySeconds: 15
            periodSeconds: 20
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: webhook-certs, mountPath: /tmp/k8s-webhook-server/serving-certs, readOnly: true}
        # The kubelet sorts containerStatuses by name, so this one comes first there.
        - name: istio-proxy
          image: midplan-scaffold:dev
          command: [python3, -S, /scaffold/sidecar.py]
