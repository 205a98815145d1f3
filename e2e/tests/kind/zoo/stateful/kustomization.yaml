resources: [../service]
patches:
  - target: {kind: Deployment}
    options: {allowKindChange: true}
    patch: |
      - {op: replace, path: /kind, value: StatefulSet}
      - {op: add, path: /spec/serviceName, value: worker}
