"""Writes the local cluster's kubeconfigs, and reads the contexts of a user's."""

import json
import os
from collections.abc import Mapping
from pathlib import Path

import yaml

from midplan.base.errors import UsageError

CONTEXT = "midplan-local"


def render_kubeconfig(cluster: Mapping[str, str], user: Mapping[str, str], namespace: str) -> str:
    """The text is JSON, which is valid YAML, and which a runner can read with no slow import."""
    name = CONTEXT
    context = {"cluster": name, "user": name, "namespace": namespace}
    return json.dumps(
        {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": name, "cluster": dict(cluster)}],
            "users": [{"name": name, "user": dict(user)}],
            "contexts": [{"name": name, "context": context}],
            "current-context": name,
        },
        indent=2,
    )


def is_local_kubeconfig(path: Path) -> bool:
    """Whether `render_kubeconfig` wrote the file."""
    # A comment could not mark the file as ours, because `kubectl config` drops comments.
    try:
        users = [user["name"] for user in yaml.safe_load(path.read_bytes())["users"]]
    except (OSError, yaml.YAMLError, LookupError, TypeError):
        return False
    return users == [CONTEXT]


def context_names(kubeconfig: Path) -> list[str]:
    """Like $KUBECONFIG, `kubeconfig` may list several files. A missing one is skipped."""
    names = []
    for path in (Path(name).expanduser() for name in str(kubeconfig).split(os.pathsep) if name):
        try:
            listed = yaml.safe_load(path.read_bytes()).get("contexts") if path.exists() else None
            names += [str(each["name"]) for each in listed or ()]
        except OSError as error:
            raise UsageError(f"cannot read {path}: {error.strerror}. Check KUBECONFIG") from None
        except (yaml.YAMLError, AttributeError, LookupError, TypeError):
            # The parser's error is left out, because it may quote a line that holds a private key.
            raise UsageError(f"{path} is not a valid kubeconfig. Check KUBECONFIG") from None
    return names
