# Flux's default NetworkPolicies let only its own namespace download artifacts. This one also lets
# midplan's controller do so. Runner pods need no access, as the controller streams to them.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: allow-midplan
  namespace: flux-system
spec:
  podSelector:
    matchLabels:
      app: source-controller
  policyTypes: [Ingress]
  ingress:
    - from:
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: midplan-system
          podSelector:
            matchLabels:
              app.kubernetes.io/name: midplan-controller
      ports:
        - {protocol: TCP, port: 9090}
