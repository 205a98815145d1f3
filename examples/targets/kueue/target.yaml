# yaml-language-server: $schema=../../../docs/target.schema.json
version: 2
images:
  - registry.k8s.io/kueue/kueue:v0.19.2
  - python:3.13-slim
install:
  - {helm: kueue-0.19.2.tgz, namespace: kueue-system}
  # These are cluster-scoped. In setup, they would make the experiments take turns.
  - queues.yaml
setup: [setup.yaml]
resource: job.yaml
done: condition=Complete
failed: condition=Failed
workers: batch.kubernetes.io/job-name=demo
busy: {log: working}
concurrent: true
# It gets ready only once the kubelet has mounted its certificate, which can take 100 s.
wait: 4m
