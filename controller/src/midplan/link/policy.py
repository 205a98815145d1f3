"""A Policy is data: all that decides whether a call outlives the worker it was made to."""

from pathlib import PurePath
from typing import Any, Literal

import yaml
from pydantic import Field, ValidationInfo, model_validator

from midplan.base.documents import FileModel, Seconds


class Keepalive(FileModel):
    """Ping after `time` of quiet, and drop the connection if `timeout` brings no answer."""

    time: Seconds
    timeout: Seconds


class Policy(FileModel):
    """Also the format of a policy file. The defaults are gRPC's own, and guard against nothing."""

    version: Literal[1] = 1
    name: str = Field(default="custom", min_length=1)
    service_config: dict[str, Any] = Field(default_factory=dict)
    keepalive: Keepalive | None = None
    connect_timeout: Seconds = 20.0
    deadlines: dict[str, Seconds] = Field(default_factory=dict)
    pod_watch: bool = False

    @model_validator(mode="before")
    @classmethod
    def _name_after_file(cls, data: Any, info: ValidationInfo) -> Any:
        if isinstance(data, dict) and (source := (info.context or {}).get("source")):
            return {"name": PurePath(source).stem, **data}
        return data

    def deadline_for(self, method: str) -> float | None:
        """A method's name matches in any letter case, as every key of a policy file does."""
        folded = {name.casefold(): seconds for name, seconds in self.deadlines.items()}
        return self.deadlines.get(method, folded.get(method.casefold()))

    def to_yaml(self) -> str:
        data = self.model_dump(mode="json", by_alias=True, exclude_none=True)
        return yaml.safe_dump(data, sort_keys=False, allow_unicode=True)
