"""Writes the local cluster's kubeconfigs, and reads the contexts of a user's."""

import json
import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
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
    """Like $KUBECONFIG, `kubeconfig` may list several files. It skips missing or empty ones."""
    names = []
    for path in _files(kubeconfig):
        try:
            content = yaml.safe_load(path.read_bytes()) if path.exists() else None
            names += [str(each["name"]) for each in (content or {}).get("contexts") or ()]
        except OSError as error:
            raise UsageError(f"cannot read {path}: {error.strerror}. Check KUBECONFIG") from None
        except (yaml.YAMLError, AttributeError, LookupError, TypeError):
            # The parser's error is left out, because it may quote a line that holds a private key.
            raise UsageError(f"{path} is not a valid kubeconfig. Check KUBECONFIG") from None
    return names


@contextmanager
def kubeconfig_for_tools(kubeconfig: Path, context: str) -> Iterator[Path]:
    """Yields a value for $KUBECONFIG that works in any folder, and in which `context` is current.

    The first file that sets the current context wins, so the user's files need no change.
    """
    with tempfile.TemporaryDirectory(prefix="midplan-context-") as folder:
        first = Path(folder, "kubeconfig")
        first.touch(0o600)
        choice = {"apiVersion": "v1", "kind": "Config", "current-context": context}
        first.write_text(json.dumps(choice))
        yield Path(os.pathsep.join(map(str, [first, *_files(kubeconfig)])))


def _files(kubeconfig: Path) -> list[Path]:
    names = str(kubeconfig).split(os.pathsep)
    return [Path(name).expanduser().absolute() for name in names if name]
