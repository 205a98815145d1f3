"""Makes each volume a plain folder, fills it from the API, and keeps it up to date."""

import asyncio
from collections.abc import Mapping
from pathlib import Path

from midplan.cluster.agent.sandbox import Sandbox, SetupError
from midplan.cluster.agent.spec import Files, Item, Source, Token, Volume
from midplan.kube import ApiError
from midplan.kube.resources import SERVICE_ACCOUNTS
from midplan.kube.transport import Request

_Content = dict[str, tuple[bytes, int]]


class Volumes:
    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox = sandbox
        self._written: dict[str, _Content] = {}

    async def fill(self, *, again: bool = False) -> None:
        """Fills each volume that is not yet filled, or with `again` every volume."""
        due = [v for v in self._sandbox.pod.spec.volumes if again or v.name not in self._written]
        outcomes = await asyncio.gather(*map(self._fill, due), return_exceptions=True)
        for volume, outcome in zip(due, outcomes, strict=True):
            if isinstance(outcome, SetupError | OSError):
                raise SetupError(f'MountVolume.SetUp failed for volume "{volume.name}": {outcome}')
            if outcome:
                raise outcome
        spec = self._sandbox.pod.spec
        for container in (*spec.init_containers, *spec.containers):
            for mount in container.volume_mounts:
                path = self._sandbox.folder(mount.name) / mount.sub_path
                if mount.sub_path and not path.exists():
                    path.mkdir(parents=True)

    async def _fill(self, volume: Volume) -> None:
        if volume.model_extra:
            raise SetupError(f"the local cluster has no {', '.join(volume.model_extra)} volumes")
        folder = self._sandbox.folder(volume.name)
        if not volume.host_path:
            folder.mkdir(parents=True, exist_ok=True)
        projected = volume.projected
        sources = projected.sources if projected else (volume,)
        mode = projected.default_mode if projected else None
        content: _Content = {}
        for part in await asyncio.gather(*(self._content(source, mode) for source in sources)):
            content |= part
        _write(folder, content, self._written.get(volume.name, {}))
        self._written[volume.name] = content

    async def _content(self, source: Source, mode: int | None) -> _Content:
        if token := source.service_account_token:
            return {token.path: (await self._token(token), 0o600)}
        if files := source.downward_api:
            return {
                item.path: (self._field(item), item.mode or mode or files.default_mode)
                for item in files.items
            }
        if files := source.secret or source.config_map:
            data = await self._sandbox.read(
                files.name or files.secret_name, secret=bool(source.secret), optional=files.optional
            )
            return _select(files, data, mode or files.default_mode)
        if source.model_extra:
            raise SetupError(f"the local cluster cannot project {', '.join(source.model_extra)}")
        return {}

    def _field(self, item: Item) -> bytes:
        if item.field_ref is None:
            raise SetupError("the local cluster has no resourceFieldRef")
        return self._sandbox.field(item.field_ref.field_path).encode()

    async def _token(self, token: Token) -> bytes:
        pod = self._sandbox.pod
        metadata = pod.metadata
        spec = {
            "audiences": [token.audience] if token.audience else [],
            "expirationSeconds": token.expiration_seconds,
            "boundObjectRef": {"apiVersion": "v1", "kind": "Pod"}
            | {"name": metadata.name, "uid": metadata.uid},
        }
        path = SERVICE_ACCOUNTS.path(metadata.namespace, pod.spec.service_account_name, "token")
        try:
            issued = await self._sandbox.node.kube.request(
                Request("POST", path, body={"spec": spec})
            )
        except ApiError as error:
            raise SetupError(f"cannot get a token: {error}") from error
        return str(issued["status"]["token"]).encode()


def _select(files: Files, data: Mapping[str, bytes], mode: int) -> _Content:
    if not files.items:
        return {key: (value, mode) for key, value in data.items()}
    missing = [item.key for item in files.items if item.key not in data]
    if missing and not files.optional:
        raise SetupError(f"it references a key that does not exist: {missing[0]}")
    return {i.path: (data[i.key], i.mode or mode) for i in files.items if i.key in data}


def _write(folder: Path, content: _Content, before: _Content) -> None:
    for name in before.keys() - content.keys():
        (folder / name).unlink(missing_ok=True)
    for name, (data, mode) in content.items():
        if before.get(name) != (data, mode):
            # The file is renamed into place, so that a reader never sees half a token.
            draft, path = folder / "..draft", folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            draft.write_bytes(data)
            draft.chmod(mode)
            draft.replace(path)
