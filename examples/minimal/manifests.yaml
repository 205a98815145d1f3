apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: tasks.minimal.midplan.dev}
spec:
  group: minimal.midplan.dev
  scope: Namespaced
  names: {kind: Task, plural: tasks}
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
              required: [seconds]
              properties:
                seconds: {type: integer, minimum: 0, maximum: 1000000}
            status:
              type: object
              properties:
                result: {type: string}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: minimal}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: minimal}
rules:
  - {apiGroups: [minimal.midplan.dev], resources: [tasks], verbs: [get, list, watch]}
  - {apiGroups: [minimal.midplan.dev], resources: [tasks/status], verbs: [patch]}
  - {apiGroups: [""], resources: [pods], verbs: [create, get, list, watch, deletecollection]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: minimal}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: minimal}
subjects: [{kind: ServiceAccount, name: minimal, namespace: default}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: minimal}
spec:
  strategy: {type: Recreate} # There is no leader election, so only one replica may run.
  selector: {matchLabels: {app: minimal}}
  template:
    metadata: {labels: {app: minimal}}
    spec:
      serviceAccountName: minimal
      containers:
        - name: controller
          image: midplan-minimal:dev
          args: [controller.py]
          env:
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            - {name: POD_NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
