# The second install step. It needs the webhook of certificates.yaml to answer.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: scaffold-system
namePrefix: scaffold-
resources: [crd.yaml, rbac.yaml, manager.yaml, webhook.yaml]
