"""The environment that tofu runs in, and the name that it signs its locks with."""

import os
import pwd
import time
from collections.abc import Mapping
from pathlib import Path

from midplan.base.variables import PREFIX
from midplan.proto.v1.runner_pb2 import Identity

# These would overrule what Init chose.
_DROPPED = ("TF_WORKSPACE", "TF_DATA_DIR")
_FIXED = {"CHECKPOINT_DISABLE": "1", "TF_IN_AUTOMATION": "1", "TF_INPUT": "0"}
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
    # For a uid with no passwd entry, some builds of tofu sign with $USER and others with nothing.
    env |= {**_FIXED, "USER": _user_name()}
    for name, folder in (("HOME", work_dir / "home"), ("TMPDIR", work_dir / "tmp")):
        if not os.access(env.get(name, ""), os.W_OK | os.X_OK):
            folder.mkdir(exist_ok=True)
            env[name] = str(folder)
    if len(os.fsencode(env["TMPDIR"])) > _TMPDIR_BYTES:
        # A short name for the same folder, for as long as this process lives.
        env["TMPDIR"] = f"/proc/{os.getpid()}/fd/{os.open(env['TMPDIR'], os.O_DIRECTORY)}"
    if kubeconfig := env.get("KUBECONFIG"):
        env["KUBE_CONFIG_PATH"] = kubeconfig
    elif env.get("KUBERNETES_SERVICE_HOST"):
        env["KUBE_IN_CLUSTER_CONFIG"] = "true"
    return env


def _user_name() -> str:
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return ""
