# yaml-language-server: $schema=../../../docs/target.schema.json
version: 2
images:
  - renku/amalthea:0.24.0
  - renku/certificates:0.0.2
  - traefik:v2.5
  - quay.io/jupyter/minimal-notebook:python-3.13
install:
  - {helm: amalthea-0.24.0.tgz, namespace: operator-system, values: [values.yaml]}
resource: server.yaml
done: jsonpath={.status.state}=running
workers: {selector: app.kubernetes.io/component=jupyterserver, container: jupyter-server}
steps:
  - delete: JupyterServer/notebook
