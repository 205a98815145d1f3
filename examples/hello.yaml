apiVersion: v1
kind: ConfigMap
metadata: {name: hello, namespace: default}
data:
  main.tf: |
    variable "name" {}
    resource "terraform_data" "greeting" { input = "Hello, ${var.name}" }
    output "greeting" { value = terraform_data.greeting.output }
---
apiVersion: midplan.dev/v1alpha1
kind: Terraform
metadata: {name: hello, namespace: default}
spec:
  interval: 10m
  approvePlan: auto
  sourceRef: {kind: ConfigMap, name: hello}
  vars: [{name: name, value: world}]
  writeOutputsToSecret: {name: hello-outputs}
