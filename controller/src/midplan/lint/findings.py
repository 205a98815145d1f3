"""The types that all of lint's checks share: a service, a client and a finding."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from midplan.base.documents import KeyPath


@dataclass(frozen=True)
class Service:
    """A gRPC service. Empty `methods`, or None for `not_idempotent`, means "not known"."""

    name: str
    methods: tuple[str, ...] = ()
    not_idempotent: tuple[str, ...] | None = ()


class Client(StrEnum):
    """An implementation of gRPC. Python's grpcio and C++ are both built on core."""

    CORE = "core"
    GO = "go"


class Kind(StrEnum):
    INVALID = "invalid"
    IGNORED_KEY = "ignored-key"
    MATCHES_NOTHING = "matches-nothing"
    SPELLING = "spelling"
    CLIENTS_DIFFER = "clients-differ"
    CAPPED_ATTEMPTS = "capped-attempts"
    WAITS_FOR_EVER = "waits-for-ever"
    UNSAFE_RETRY = "unsafe-retry"
    NO_KEEPALIVE = "no-keepalive"
    NO_BACKOFF = "no-backoff"
    UNRESOLVED = "unresolved"
    UNSEEN = "unseen"
    NOTE = "note"


@dataclass(frozen=True)
class Finding:
    kind: Kind
    path: KeyPath
    message: str
    sample: Any = field(default=None, compare=False, repr=False)
    """A config with this fault and no other, to put to each client."""
    harmless_in: Client | None = None
    """The client that does what the author meant, if only one does."""
    cause: KeyPath = ()
    """A finding about behaviour has no path. This is the setting that causes the behaviour."""
    line: int | None = None

    @property
    def hazard(self) -> bool:
        return self.kind not in (Kind.NOTE, Kind.UNSEEN)

    @property
    def refuses(self) -> bool:
        """Whether the repair had to guess what was meant, so that no program should run on it."""
        return self.kind in (Kind.INVALID, Kind.IGNORED_KEY, Kind.MATCHES_NOTHING)
