version: 2
command: [python, -m, kopf, run, --standalone, --namespace, $(NAMESPACE), broken.py]
manifests: [crd.yaml]
images:
  report-worker: {command: [python, worker.py]}
resource:
  apiVersion: example.midplan.dev/v1
  kind: Report
  metadata: {name: demo}
  spec: {seconds: 5}
workers: app=report-worker
busy: {log: rendering}
done: jsonpath={.status.render}
bound: 15s
concurrent: true
