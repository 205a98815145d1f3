"""The keys, configuration and command lines of etcd and the three Kubernetes programs."""

import base64
import os
from dataclasses import dataclass
from pathlib import Path

from midplan.base.pki import Authority, KeyPair
from midplan.cluster.kubeconfig import render_kubeconfig
from midplan.cluster.local.directory import Layout
from midplan.cluster.local.network import Network

# Agents renew their Leases each second, so a node is lost only after eight missed heartbeats.
NODE_GRACE_SECONDS = 8
TOLERATION_SECONDS = 5

GO_ENVIRONMENT = {"GOMAXPROCS": str(max((os.cpu_count() or 2) // 2, 1)), "GOGC": "300"}
"""These save a fifth of the control plane's processor time, for about 100 MiB more memory."""

_CONTROLLERS = (
    "clusterrole-aggregation",
    "daemonset",
    "deployment",
    "disruption",
    "ephemeral-volume",
    "garbage-collector",
    "job",
    "namespace",
    "node-lifecycle",
    "persistentvolume-binder",
    "persistentvolume-protection",
    "persistentvolumeclaim-protection",
    "pod-garbage-collector",
    "replicaset",
    "resourcequota",
    "root-ca-certificate-publisher",
    "serviceaccount",
    "statefulset",
    "taint-eviction",
)

_ADMISSION = """\
apiVersion: apiserver.config.k8s.io/v1
kind: AdmissionConfiguration
plugins:
- name: PodSecurity
  configuration:
    apiVersion: pod-security.admission.config.k8s.io/v1
    kind: PodSecurityConfiguration
    defaults: {enforce: restricted, warn: restricted}
"""


@dataclass(frozen=True)
class Identity:
    certificate: Path
    key: Path


class ControlPlane:
    def __init__(self, layout: Layout, network: Network, binaries: Path) -> None:
        self._layout, self._host, self._binaries = layout, network.host, binaries
        self.port, self._etcd_port, self._peer_port = network.free_ports(3)
        self.url = f"https://{self._host}:{self.port}"
        self._authority = Authority.create("midplan-cluster")
        self.ca = self._write("ca.crt", self._authority.certificate)
        # etcd has a CA of its own. Otherwise any client of the API server could read etcd.
        etcd = Authority.create("midplan-etcd")
        self._etcd_ca = self._write("etcd-ca.crt", etcd.certificate)
        self._etcd = self._save(
            "etcd", etcd.issue("etcd", server=True, client=True, hosts=[self._host])
        )
        admin = self._authority.issue("midplan-admin", client=True, groups=["system:masters"])
        self.kubeconfig = self._write_own_kubeconfig(admin)
        self._write_users_kubeconfig(admin)

    def serving_identity(self, name: str, address: str) -> Identity:
        return self._save(name, self._authority.issue(name, server=True, hosts=[address]))

    def etcd(self) -> list[str]:
        clients = f"https://{self._host}:{self._etcd_port}"
        peers = f"https://{self._host}:{self._peer_port}"
        tls = {
            "cert_file": self._etcd.certificate,
            "key_file": self._etcd.key,
            "trusted_ca_file": self._etcd_ca,
            "client_cert_auth": "true",
        }
        return self._command(
            "etcd",
            data_dir=self._layout.state / "etcd",
            listen_client_urls=clients,
            advertise_client_urls=clients,
            listen_peer_urls=peers,
            initial_advertise_peer_urls=peers,
            initial_cluster=f"default={peers}",
            logger="zap",
            unsafe_no_fsync="true",
            # The timers are short, because even a lone member waits for an election at its start.
            heartbeat_interval=50,
            election_timeout=250,
            # Without this and WatchList=false, watches fail with "Too large resource version".
            experimental_watch_progress_notify_interval="1s",
            **tls,
            **{f"peer_{flag}": value for flag, value in tls.items()},
        )

    def api_server(self) -> list[str]:
        serving = self.serving_identity("kube-apiserver", self._host)
        to_nodes = self._save("to-nodes", self._authority.issue("kube-apiserver", client=True))
        tokens = self._save("tokens", self._authority.issue("service-accounts", client=True))
        return self._command(
            "kube-apiserver",
            bind_address=self._host,
            advertise_address=self._host,
            secure_port=self.port,
            tls_cert_file=serving.certificate,
            tls_private_key_file=serving.key,
            client_ca_file=self.ca,
            authorization_mode="RBAC",
            # placement.py needs these two plugins.
            enable_admission_plugins="PodNodeSelector,PodTolerationRestriction",
            admission_control_config_file=self._write("admission.yaml", _ADMISSION.encode()),
            allow_privileged="true",
            etcd_servers=f"https://{self._host}:{self._etcd_port}",
            etcd_cafile=self._etcd_ca,
            etcd_certfile=self._etcd.certificate,
            etcd_keyfile=self._etcd.key,
            feature_gates="WatchList=false",
            endpoint_reconciler_type="none",  # Endpoints refuse a loopback address.
            service_cluster_ip_range="10.96.0.0/16",
            service_account_issuer="https://kubernetes.default.svc",
            service_account_key_file=tokens.certificate,
            service_account_signing_key_file=tokens.key,
            kubelet_preferred_address_types="InternalIP",
            kubelet_certificate_authority=self.ca,
            kubelet_client_certificate=to_nodes.certificate,
            kubelet_client_key=to_nodes.key,
            default_not_ready_toleration_seconds=TOLERATION_SECONDS,
            default_unreachable_toleration_seconds=TOLERATION_SECONDS,
            profiling="false",
        )

    def controller_manager(self) -> list[str]:
        return self._client_command(
            "kube-controller-manager",
            controllers=",".join(f"{name}-controller" for name in _CONTROLLERS),
            root_ca_file=self.ca,
            flex_volume_plugin_dir=self._layout.state / "flex-volumes",
            node_monitor_period="1s",
            node_monitor_grace_period=f"{NODE_GRACE_SECONDS}s",
            node_eviction_rate=100,
            # Without these two, evictions stop whenever several experiments lose a node at once.
            secondary_node_eviction_rate=100,
            large_cluster_size_threshold=0,
        )

    def scheduler(self) -> list[str]:
        return self._client_command("kube-scheduler")

    def _client_command(self, program: str, **flags: object) -> list[str]:
        return self._command(
            program,
            kubeconfig=self.kubeconfig,
            secure_port=0,
            leader_elect="false",
            kube_api_qps=200,
            kube_api_burst=400,
            **flags,
        )

    def _command(self, program: str, **flags: object) -> list[str]:
        options = (f"--{flag.replace('_', '-')}={value}" for flag, value in flags.items())
        return [str(self._binaries / program), *options]

    def _write_own_kubeconfig(self, admin: KeyPair) -> Path:
        """Names the keys by path, since the Python client copies inline keys to temporary files."""
        files = self._save("admin", admin)
        cluster = {"server": self.url, "certificate-authority": str(self.ca)}
        user = {"client-certificate": str(files.certificate), "client-key": str(files.key)}
        return self._write("admin.kubeconfig", render_kubeconfig(cluster, user, "default").encode())

    def _write_users_kubeconfig(self, admin: KeyPair) -> None:
        cluster = {
            "server": self.url,
            "certificate-authority-data": base64.b64encode(self._authority.certificate).decode(),
        }
        user = {
            "client-certificate-data": base64.b64encode(admin.certificate).decode(),
            "client-key-data": base64.b64encode(admin.key).decode(),
        }
        self._layout.kubeconfig.unlink(missing_ok=True)
        self._layout.kubeconfig.touch(mode=0o600)
        self._layout.kubeconfig.write_text(render_kubeconfig(cluster, user, "default"))

    def _save(self, name: str, pair: KeyPair) -> Identity:
        return Identity(
            self._write(f"{name}.crt", pair.certificate), self._write(f"{name}.key", pair.key)
        )

    def _write(self, name: str, content: bytes) -> Path:
        path = self._layout.state / name
        path.write_bytes(content)
        return path
