version: 2
images:
  # kind builds the image. The local cluster runs the command in its place, in this folder.
  midplan-minimal:dev: {build: ../.., dockerfile: Dockerfile, command: [python]}
manifests: [manifests.yaml]
resource:
  apiVersion: minimal.midplan.dev/v1
  kind: Task
  metadata: {name: demo}
  spec: {seconds: 10}
workers: app=worker
busy: {log: working}
done: jsonpath={.status.result}
hang: {patch: {spec: {seconds: 100000}}}
metrics: {port: 8080}
bound: 30s # This is longer than the deadline in policy.py.
wait: 90s
sibling: false
concurrent: true
