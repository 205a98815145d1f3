# The first install step, a stand-in for cert-manager. Its webhook begins to answer 3 s after its
# pod is Ready, and no Certificate can be created until then.
apiVersion: v1
kind: Namespace
metadata: {name: issuer-system}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: certificates.issuer.zoo.midplan.dev}
spec:
  group: issuer.zoo.midplan.dev
  scope: Namespaced
  names: {kind: Certificate, plural: certificates}
  versions:
    - name: v1
      served: true
      storage: true
      subresources: {status: {}}
      schema:
        openAPIV3Schema:
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              required: [dnsNames, secretName]
              properties:
                dnsNames: {type: array, items: {type: string}}
                secretName: {type: string}
            status: {type: object, x-kubernetes-preserve-unknown-fields: true}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: issuer, namespace: issuer-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: zoo-issuer}
rules:
  - {apiGroups: [issuer.zoo.midplan.dev], resources: [certificates], verbs: [list]}
  - {apiGroups: [issuer.zoo.midplan.dev], resources: [certificates/status], verbs: [update]}
  - {apiGroups: [""], resources: [secrets], verbs: [get, create]}
  - apiGroups: [admissionregistration.k8s.io]
    resources: [validatingwebhookconfigurations]
    verbs: [list, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: zoo-issuer}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: zoo-issuer}
subjects: [{kind: ServiceAccount, name: issuer, namespace: issuer-system}]
---
apiVersion: v1
kind: Service
metadata: {name: issuer-webhook, namespace: issuer-system}
spec:
  selector: {app.kubernetes.io/name: issuer}
  ports: [{name: https, port: 443, targetPort: 9443}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: issuer, namespace: issuer-system}
spec:
  strategy: {type: Recreate}
  selector: {matchLabels: {app.kubernetes.io/name: issuer}}
  template:
    metadata: {labels: {app.kubernetes.io/name: issuer}}
    spec:
      serviceAccountName: issuer
      containers:
        - name: issuer
          image: midplan-scaffold:dev
          command: [python3, /scaffold/issuer.py]
          ports: [{name: https, containerPort: 9443}]
          readinessProbe: {httpGet: {path: /readyz, port: 8081}, periodSeconds: 1}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  name: zoo-issuer
  # This names the certificate that the issuer makes for itself as it starts.
  annotations: {cert-manager.io/inject-ca-from: issuer-system/issuer}
webhooks:
  - name: webhook.issuer.zoo.midplan.dev
    admissionReviewVersions: [v1]
    failurePolicy: Fail
    sideEffects: None
    clientConfig:
      service: {name: issuer-webhook, namespace: issuer-system, path: /validate}
    rules:
      - apiGroups: [issuer.zoo.midplan.dev]
        apiVersions: [v1]
        operations: [CREATE, UPDATE]
        resources: [certificates]
