# The cluster that `make e2e` and `--cluster kind` create.
kind: Cluster
apiVersion: kind.x-k8s.io/v1alpha4
name: midplan
nodes:
  - role: control-plane
  - role: worker
  # The node that experiments lose. It is tainted from the start, so that no bystander is on it.
  - role: worker
    labels:
      midplan.dev/spare: midplan-worker2
    kubeadmConfigPatches:
      - |
        kind: JoinConfiguration
        nodeRegistration:
          taints:
            - {key: midplan.dev/spare, value: midplan-worker2, effect: NoSchedule}
# With the usual timers, a lost node's pods are evicted after about six minutes. These patches name
# no apiVersion, so that kind converts extraArgs for kubeadm's v1beta4 (Kubernetes 1.36 and later).
kubeadmConfigPatches:
  - |
    kind: ClusterConfiguration
    apiServer:
      extraArgs:
        # The last two let a namespace send another operator's worker to the spare node.
        enable-admission-plugins: NodeRestriction,PodNodeSelector,PodTolerationRestriction
        default-not-ready-toleration-seconds: "5"
        default-unreachable-toleration-seconds: "5"
    controllerManager:
      extraArgs:
        node-monitor-period: 1s
        node-monitor-grace-period: 16s
        # Experiments lose the node one after another, and each makes and deletes a namespace.
        node-eviction-rate: "100"
        kube-api-qps: "200"
        kube-api-burst: "400"
        # A lone control plane needs no election, and would exit when a test freezes etcd.
        leader-elect: "false"
    etcd:
      local:
        extraArgs:
          unsafe-no-fsync: "true" # nothing here has to outlive a crash of the machine
    scheduler:
      extraArgs:
        leader-elect: "false"
  - |
    kind: KubeletConfiguration
    nodeLeaseDurationSeconds: 8 # renewed four times in that period
    nodeStatusUpdateFrequency: 2s
