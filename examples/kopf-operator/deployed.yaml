# fixed.py, started by its manifests. Unlike a `command`, that works on kind too.
version: 2
manifests: [crd.yaml, operator.yaml]
images: # for the local cluster; kind needs the Dockerfile's images
  report-operator: {command: [python, -m, kopf, run, --standalone]}
  report-worker: {command: [python, worker.py]}
resource:
  apiVersion: example.midplan.dev/v1
  kind: Report
  metadata: {name: demo}
  spec: {seconds: 8}
workers: app=report-worker
busy: {log: rendering}
done: jsonpath={.status.render}
bound: 20s
concurrent: true
