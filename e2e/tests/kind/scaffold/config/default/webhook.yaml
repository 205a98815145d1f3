# Kustomize does not rewrite dnsNames or the annotation, so they hold the final names.
apiVersion: issuer.zoo.midplan.dev/v1
kind: Certificate
metadata: {name: serving-cert, namespace: system}
spec:
  secretName: webhook-server-cert
  dnsNames: [scaffold-webhook-service.scaffold-system.svc]
---
apiVersion: v1
kind: Service
metadata: {name: webhook-service, namespace: system}
spec:
  selector: {app.kubernetes.io/name: scaffold, control-plane: controller-manager}
  ports: [{port: 443, targetPort: 9443}]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  name: validating-webhook-configuration
  annotations: {cert-manager.io/inject-ca-from: scaffold-system/scaffold-serving-cert}
webhooks:
  - name: vbackup-v1.kb.io
    admissionReviewVersions: [v1]
    failurePolicy: Fail
    sideEffects: None
    clientConfig:
      service:
        name: webhook-service
        namespace: system
        path: /validate-scaffold-zoo-midplan-dev-v1-backup
    rules:
      - apiGroups: [scaffold.zoo.midplan.dev]
        apiVersions: [v1]
        operations: [CREATE, UPDATE]
        resources: [backups]
