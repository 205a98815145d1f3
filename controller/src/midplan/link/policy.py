"""A Policy holds every setting that decides whether a call outlives its worker."""

from difflib import get_close_matches
from pathlib import PurePath
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, model_validator
from pydantic.alias_generators import to_camel

from .durations import Seconds

# Fields are snake_case in Python, and camelCase in files.
_CONFIG = ConfigDict(frozen=True, extra="forbid", alias_generator=to_camel, validate_by_name=True)


class Keepalive(BaseModel):
    """Ping after `time` of quiet, and drop the connection if `timeout` brings no answer."""

    model_config = _CONFIG

    time: Seconds
    timeout: Seconds


class Policy(BaseModel):
    """Start from `Policy.preset("hardened")`. The defaults are gRPC's own, and guard nothing."""

    model_config = _CONFIG

    version: Literal[1] = 1
    name: str = Field(default="custom", min_length=1)
    service_config: dict[str, Any] = Field(default_factory=dict)
    keepalive: Keepalive | None = None
    connect_timeout: Seconds = 20.0
    deadlines: dict[str, Seconds] = Field(default_factory=dict)
    default_deadline: Seconds | None = None
    """The deadline of each method that `deadlines` does not name."""
    stream_idle_timeout: Seconds | None = None
    """The longest wait for the next message of a stream."""
    pod_watch: bool = False

    @classmethod
    def preset(cls, name: str, /, **changes: Any) -> Self:
        """One of four policies that suit any service. Each of `changes` replaces one field."""
        presets, key = _presets(), name.strip().casefold()
        if key not in presets:
            close = get_close_matches(key[:200], presets, n=1)
            hint = f"Did you mean {close[0]}?" if close else f"Choose from: {', '.join(presets)}."
            raise ValueError(f"unknown preset {name[:80]!r}. {hint}")
        return cls.model_validate({"name": key, **presets[key], **changes})

    def deadline_for(self, method: str) -> float | None:
        """A method's name matches in any letter case, as every key of a policy file does."""
        if method in self.deadlines:
            return self.deadlines[method]
        folded = {name.casefold(): seconds for name, seconds in self.deadlines.items()}
        return folded.get(method.casefold(), self.default_deadline)

    def misspelled_deadlines(self, methods: list[str]) -> dict[str, str]:
        """Maps each name in `deadlines` that is nearly, but not quite, a method to that method."""
        known = {method.casefold(): method for method in methods}
        unknown = (name for name in self.deadlines if name.casefold() not in known)
        close = {name: get_close_matches(name.casefold(), known, 1, 0.75) for name in unknown}
        return {name: known[found[0]] for name, found in close.items() if found}

    def to_yaml(self) -> str:
        import yaml  # Nothing else in this folder needs PyYAML.

        data = self.model_dump(mode="json", by_alias=True, exclude_none=True)
        return yaml.safe_dump(data, sort_keys=False, allow_unicode=True)

    @model_validator(mode="before")
    @classmethod
    def _name_after_file(cls, data: Any, info: ValidationInfo) -> Any:
        if isinstance(data, dict) and (source := (info.context or {}).get("source")):
            return {"name": PurePath(source).stem, **data}
        return data


def _presets() -> dict[str, dict[str, Any]]:
    retry = {
        "maxAttempts": 4,
        "initialBackoff": "0.01s",
        "maxBackoff": "0.01s",
        "backoffMultiplier": 1,
        "retryableStatusCodes": ["UNAVAILABLE"],
    }
    # When the worker dies, the retry waits for a channel that will never be ready.
    incident = {"service_config": _for_every_method(waitForReady=True, retryPolicy=retry)}
    # This ends a call whose socket closes, but not a call to a worker that falls silent.
    fail_fast = {"service_config": _for_every_method(waitForReady=False, retryPolicy=retry)}
    # Pings find a frozen or cut-off worker. A stuck handler answers them, and still hangs its call.
    keepalive = {
        **fail_fast,
        "keepalive": Keepalive(time=10, timeout=20),
        "connect_timeout": "5s",
    }
    # Every call ends. No call is retried, because any method may have side effects.
    hardened = {
        **keepalive,
        "service_config": _for_every_method(waitForReady=False),
        "default_deadline": "1h",
        "stream_idle_timeout": "5m",
        "pod_watch": True,
    }
    return {
        "incident": incident,
        "fail-fast": fail_fast,
        "keepalive": keepalive,
        "hardened": hardened,
    }


def _for_every_method(**settings: Any) -> dict[str, Any]:
    return {"methodConfig": [{"name": [{}], **settings}]}
