"""Checks that kind can work on this machine, and says how to fix it if it cannot."""

import platform
import shutil
from pathlib import Path

from midplan.base.errors import MidplanError
from midplan.cluster.tools import Tools

INOTIFY = Path("/proc/sys/fs/inotify/max_user_instances")
# Every node's systemd, kubelet and containerd take some, and under cgroup v2 so does each
# container. With the usual limit of 128, pods fail part of the way through the suite.
INOTIFY_NEEDED = 256


class KindUnusable(MidplanError):
    """kind cannot work here. The local cluster may."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"cannot use kind: {reason}\nOr set MIDPLAN_CLUSTER=local.")
        self.reason = reason


async def check_machine(tools: Tools) -> None:
    """Raises KindUnusable."""
    for program in ("docker", "kind"):
        if shutil.which(program) is None:
            raise KindUnusable(f"there is no {program} on PATH. Install it.")
    try:
        kernel = await tools.run("docker", "version", "--format", "{{.Server.KernelVersion}}")
    except MidplanError as error:
        if "permission denied" in str(error).lower():
            raise KindUnusable(
                "you may not use the Docker engine. Run `sudo usermod -aG docker $USER`, and "
                f"log in again.\n{error}"
            ) from None
        raise KindUnusable(
            "no Docker engine answers. Start Docker Desktop, or run `sudo systemctl start docker`."
            f"\n{error}"
        ) from None
    # An engine in a virtual machine has limits of its own, which cannot be read from here.
    shares_our_kernel = kernel.strip() == platform.release() and INOTIFY.exists()
    if shares_our_kernel and (limit := int(INOTIFY.read_text())) < INOTIFY_NEEDED:
        raise KindUnusable(
            f"this machine allows {limit} inotify instances, and three nodes full of pods need "
            f"{INOTIFY_NEEDED}. Run `sudo sysctl fs.inotify.max_user_instances=512`."
        )
