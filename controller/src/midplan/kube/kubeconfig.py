"""Picks one context out of a list of kubeconfig files, by kubectl's rules.

The official client's rules differ. It takes the last file's current context, and looks for a user's
certificate beside the file that has the cluster. It also drops a user's `as`.
"""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated
from urllib.parse import quote

import yaml
from kubernetes.aio.config import ConfigException
from pydantic import Field

from midplan.kube.models import Model
from midplan.kube.resources import Json

_FILE_KEYS = ("certificate-authority", "client-certificate", "client-key", "tokenFile")
_HeaderValue = Annotated[str, Field(pattern=r"^[^\x00-\x1f\x7f]*$")]


@dataclass(frozen=True)
class Context:
    """Every path in it is absolute."""

    cluster: Json = field(repr=False)
    user: Json = field(repr=False)


class _Impersonation(Model):
    name: _HeaderValue = Field("", alias="as")
    uid: _HeaderValue = Field("", alias="as-uid")
    groups: tuple[_HeaderValue, ...] = Field((), alias="as-groups")
    extra: dict[str, tuple[_HeaderValue, ...]] = Field({}, alias="as-user-extra")


def read_context(paths: str, name: str | None) -> Context:
    """The first file that sets a value wins. Files that are missing or empty are skipped."""
    listed = [Path(each).expanduser().absolute() for each in paths.split(os.pathsep) if each]
    files = {path: yaml.safe_load(path.read_bytes()) or {} for path in listed if path.exists()}
    if not files:
        raise ConfigException("there is no such file")
    name = name or next(filter(None, (each.get("current-context") for each in files.values())), "")
    if not name:
        raise ConfigException("it has no current-context")
    context = _entry(files, "context", name)
    user = _entry(files, "user", context["user"]) if context.get("user") else {}
    return Context(_entry(files, "cluster", context["cluster"]), user)


def impersonation_headers(user: Json) -> tuple[tuple[str, str], ...]:
    keys = {key: value for key, value in user.items() if key == "as" or key.startswith("as-")}
    acts_as = _Impersonation.model_validate(keys)
    headers = [("Impersonate-Uid", acts_as.uid)] if acts_as.uid else []
    headers += [("Impersonate-Group", group) for group in acts_as.groups]
    for key, values in acts_as.extra.items():
        headers += [(f"Impersonate-Extra-{quote(key, safe='')}", value) for value in values]
    if acts_as.name:
        return (("Impersonate-User", acts_as.name), *headers)
    if headers:
        raise ConfigException("its user has as-uid, as-groups or as-user-extra, which need `as`")
    return ()


def _entry(files: dict[Path, Json], kind: str, name: str) -> Json:
    for path, content in files.items():
        for each in content.get(f"{kind}s") or ():
            if each["name"] == name:
                return _anchored(each[kind] or {}, path.parent)
    raise ConfigException(f"it has no {kind} named {name!r}")


def _anchored(entry: Json, folder: Path) -> Json:
    """Drops empty values, and takes each relative path from the folder of the entry's file."""
    entry = {key: value for key, value in entry.items() if value}
    entry |= {key: str(folder / entry[key]) for key in _FILE_KEYS if key in entry}
    if "exec" in entry and os.sep in (command := entry["exec"]["command"]):
        entry["exec"] = entry["exec"] | {"command": str(folder / command)}
    return entry
