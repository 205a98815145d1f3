# sweeps.py adds the ConfigMap `zoo`, which holds the program and its habits.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: tasks.sweep.midplan.dev}
spec:
  group: sweep.midplan.dev
  scope: Namespaced
  names: {kind: Task, plural: tasks}
  versions:
    - name: v1
      served: true
      storage: true
      subresources: {status: {}}
      schema:
        openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: operator}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: operator}
rules:
  - apiGroups: ["", sweep.midplan.dev]
    resources: [configmaps, tasks, tasks/status]
    verbs: [list, watch, create, update, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: operator}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: operator}
subjects: [{kind: ServiceAccount, name: operator, namespace: default}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: operator}
spec:
  selector: {matchLabels: {app: operator}}
  template:
    metadata: {labels: {app: operator}}
    spec:
      serviceAccountName: operator
      terminationGracePeriodSeconds: 1
      volumes: [{name: zoo, configMap: {name: zoo}}]
      containers:
        - name: operator
          image: python:3.13-slim
          command: [python3, -S, /zoo/operators.py, $(BUG)]
          volumeMounts: [{name: zoo, mountPath: /zoo}]
          env:
            - {name: ACCOUNT, value: /var/run/secrets/kubernetes.io/serviceaccount}
            - {name: NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
            - {name: BUG, valueFrom: {configMapKeyRef: {name: zoo, key: bug}}}
            - {name: BACK_OFF, valueFrom: {configMapKeyRef: {name: zoo, key: back-off}}}
