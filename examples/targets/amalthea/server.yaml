apiVersion: amalthea.dev/v1alpha1
kind: JupyterServer
metadata: {name: notebook}
spec:
  jupyterServer: {image: "quay.io/jupyter/minimal-notebook:python-3.13"}
  auth: {token: example-token}
  # The operator says "running" once it can fetch this host. kind has no ingress controller, so the
  # host is the server's own Service, which the patch gives an address.
  routing: {host: notebook.$(NAMESPACE).svc}
  patches:
    - type: application/json-patch+json
      patch: [{op: remove, path: /service/spec/clusterIP}]
