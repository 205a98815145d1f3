# One of the zoo's operators. Its values are `name`, `habits` and `declaresMetrics`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: tasks.{{ .Values.name }}.zoo.midplan.dev
spec:
  group: {{ .Values.name }}.zoo.midplan.dev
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
kind: ClusterRole
metadata:
  name: zoo-{{ .Values.name }}
rules:
  - apiGroups: ["", batch, "{{ .Values.name }}.zoo.midplan.dev"]
    resources: [pods, jobs, tasks, tasks/status]
    verbs: ["*"]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: zoo-{{ .Values.name }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "zoo-{{ .Values.name }}"}
subjects: [{kind: ServiceAccount, name: operator, namespace: "{{ .Release.Namespace }}"}]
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
      containers:
        - name: operator
          image: midplan-zoo:dev
          command: [python3, /zoo/operators.py, "{{ .Values.name }}", "{{ .Values.habits }}"]
          {{- if .Values.declaresMetrics }}
          ports: [{name: metrics, containerPort: 8080}]
          {{- end }}
