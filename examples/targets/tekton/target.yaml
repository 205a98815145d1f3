# yaml-language-server: $schema=../../../docs/target.schema.json
version: 2
images:
  - ghcr.io/tektoncd/pipeline/controller-10a3e32792f33651396d02b6855a6e36:v1.6.6
  - ghcr.io/tektoncd/pipeline/webhook-d4749e605405422fd87700164e31b2d1:v1.6.6
  - ghcr.io/tektoncd/pipeline/entrypoint-bff0a22da108bc2f16c818c97641a296:v1.6.6
  - python:3.13-slim
install: release.yaml
operator: app=tekton-pipelines-controller
resource:
  apiVersion: tekton.dev/v1
  kind: TaskRun
  metadata: {name: demo}
  spec:
    retries: 1
    timeout: 40s
    taskSpec:
      steps:
        - name: work
          image: python:3.13-slim
          command: [sh, -c, "echo working; sleep 15; test ! -e /tmp/hang || sleep infinity"]
workers: tekton.dev/taskRun
busy: {log: working}
done: condition=Succeeded
failed: condition=Succeeded=False
hang: {exec: [touch, /tmp/hang]}
bound: 75s
concurrent: true
# The pod of a failed try is kept, for its log.
allow: leftover-pods
