# The operator as a Deployment, with the rights that it needs. It serves its own namespace.
apiVersion: v1
kind: ServiceAccount
metadata: {name: report-operator}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: report-operator}
rules:
  - {apiGroups: [example.midplan.dev], resources: [reports], verbs: [list, watch, patch]}
  - {apiGroups: [""], resources: [pods], verbs: [create, get, delete, deletecollection]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: report-operator}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: report-operator}
subjects: [{kind: ServiceAccount, name: report-operator, namespace: default}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: report-operator}
spec:
  selector: {matchLabels: {app: report-operator}}
  template:
    metadata: {labels: {app: report-operator}}
    spec:
      serviceAccountName: report-operator
      containers:
        - name: operator
          image: report-operator
          imagePullPolicy: IfNotPresent
          args: [--namespace, $(POD_NAMESPACE), fixed.py]
          env:
            - {name: POD_NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
