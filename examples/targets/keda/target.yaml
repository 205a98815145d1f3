# yaml-language-server: $schema=../../../docs/target.schema.json
version: 2
images:
  ghcr.io/kedacore/keda:2.20.2:
  ghcr.io/kedacore/keda-metrics-apiserver:2.20.2:
  ghcr.io/kedacore/keda-admission-webhooks:2.20.2:
  example-scaler:dev: {build: .}
install: {kustomize: .}
operator: app=keda-operator
setup: scaler.yaml
resource:
  apiVersion: keda.sh/v1alpha1
  kind: ScaledObject
  metadata: {name: demo}
  spec:
    scaleTargetRef: {name: app}
    pollingInterval: 2
    maxReplicaCount: 1
    triggers:
      - {type: external, metadata: {scalerAddress: "scaler.$(NAMESPACE):50051"}}
workers: app=scaler
trigger:
  after: condition=Active=False
  patch:
    spec:
      triggers:
        - {type: external, metadata: {scalerAddress: "scaler.$(NAMESPACE):50051", load: high}}
done: deployment/app --for=jsonpath={.spec.replicas}=1
hang: {exec: [touch, /tmp/hang]}
nudge: {spec: {cooldownPeriod: 301}}
sibling: false # its webhook refuses a second ScaledObject for one Deployment
pprof: 8082
bound: 45s
