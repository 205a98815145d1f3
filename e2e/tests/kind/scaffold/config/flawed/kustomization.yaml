# The same operator with the two bugs that backups.py marks.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../default]
patches:
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata: {name: scaffold-controller-manager, namespace: scaffold-system}
      spec:
        template:
          spec:
            containers:
              - name: manager
                env: [{name: FLAWED, value: "true"}]
