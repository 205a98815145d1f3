# KEDA's release manifest, with its profiler on, and with images that kind is given left unpulled.
resources: [keda-2.20.2.yaml]
patches:
  - target: {kind: Deployment}
    patch: |
      - {op: add, path: /spec/template/spec/containers/0/imagePullPolicy, value: IfNotPresent}
  - target: {kind: Deployment, name: keda-operator}
    patch: |
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: "--profiling-bind-address=:8082"}
