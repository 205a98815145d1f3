# yaml-language-server: $schema=../../../docs/target.schema.json
version: 2
# The wheel holds the Helm chart.
prepare: [python, -m, pip, install, -qU, --no-deps, --target, .wheel, dask-kubernetes==2026.3.0]
images:
  dask-kubernetes:2026.3.0: {build: .}
install:
  helm: .wheel/dask_kubernetes/operator/deployment/helm/dask-kubernetes-operator
  namespace: dask-operator
  values: values.yaml
resource: job.yaml
workers: dask.org/component=job-runner
busy: {log: working}
done: jsonpath={.status.jobStatus}=Successful
failed: jsonpath={.status.jobStatus}=Failed
hang: {exec: [touch, /tmp/hang]}
bound: 30s
concurrent: true
# A DaskJob is not retried, by design.
allow: gave-up
