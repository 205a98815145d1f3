# The fault is aimed at the job's runner pod. To keep the run light, the job does not use its
# cluster, which has a scheduler and no workers.
apiVersion: kubernetes.dask.org/v1
kind: DaskJob
metadata: {name: demo}
spec:
  job:
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 1
      containers:
        - name: job
          image: dask-kubernetes:2026.3.0
          command: [sh, -c, "echo working; sleep 15; test ! -e /tmp/hang || sleep infinity"]
  cluster:
    spec:
      worker:
        replicas: 0
        spec:
          containers:
            - {name: worker, image: "dask-kubernetes:2026.3.0", command: [dask, worker]}
      scheduler:
        spec:
          terminationGracePeriodSeconds: 1
          containers:
            - name: scheduler
              image: dask-kubernetes:2026.3.0
              command: [dask, scheduler, --no-dashboard]
        service:
          type: ClusterIP
          selector: {dask.org/cluster-name: demo, dask.org/component: scheduler}
          ports: [{name: tcp-comm, port: 8786}]
