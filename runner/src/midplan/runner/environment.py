"""The environment that tofu runs in, and the owner's name that it writes into its locks."""

import os
import pwd
import time
from collections.abc import Mapping
from pathlib import Path

from midplan.base.variables import PREFIX
from midplan.proto.v1.runner_pb2 import Identity

# These variables would override the workspace and back end that Init chose.
_DROPPED = ("TF_WORKSPACE", "TF_DATA_DIR")
_FIXED = {"CHECKPOINT_DISABLE": "1", "TF_IN_AUTOMATION": "1", "TF_INPUT": "0"}
_PROXIES = ("http_proxy", "https_proxy", "all_proxy")
# A provider listens on a Unix socket in TMPDIR, and a socket's whole path must fit in 108 bytes.
_TMPDIR_BYTES = 80


def identity() -> Identity:
    return Identity(lock_owner=f"{_user_name()}@{os.uname().nodename}", clock=time.time())


def tofu_environment(inherited: Mapping[str, str], work_dir: Path) -> dict[str, str]:
    env = {
        name: value
        for name, value in inherited.items()
        if name not in _DROPPED and not name.startswith(PREFIX)
    }
    # For a uid with no passwd entry, some builds of tofu put $USER in a lock and others nothing.
    env |= {**_FIXED, "USER": _user_name()}
    for name, folder in (("HOME", work_dir / "home"), ("TMPDIR", work_dir / "tmp")):
        if not os.access(env.get(name, ""), os.W_OK | os.X_OK):
            folder.mkdir(exist_ok=True)
            env[name] = str(folder)
    if len(os.fsencode(env["TMPDIR"])) > _TMPDIR_BYTES:
        # This is a short path to the same folder, and is valid while this process lives.
        env["TMPDIR"] = f"/proc/{os.getpid()}/fd/{os.open(env['TMPDIR'], os.O_DIRECTORY)}"
    if kubeconfig := env.get("KUBECONFIG"):
        env["KUBE_CONFIG_PATH"] = kubeconfig
    elif env.get("KUBERNETES_SERVICE_HOST"):
        env["KUBE_IN_CLUSTER_CONFIG"] = "true"
    return env | _proxy_exceptions(env)


def _proxy_exceptions(env: Mapping[str, str]) -> dict[str, str]:
    """Keeps the pod's own API server, which holds the default back end, from any proxy."""
    host = env.get("KUBERNETES_SERVICE_HOST")
    if not host or not any(name.lower() in _PROXIES for name in env):
        return {}
    exceptions = {}
    # Go prefers the name in capitals, and curl and git prefer the other.
    for name in "NO_PROXY", "no_proxy":
        hosts = env.get(name) or env.get(name.swapcase(), "")
        if hosts.strip() != "*":
            exceptions[name] = f"{hosts},{host},kubernetes.default.svc".lstrip(",")
    return exceptions


def _user_name() -> str:
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return ""
