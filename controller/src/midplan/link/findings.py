"""What the checks of a service config are told, and what they report."""

from dataclasses import dataclass
from enum import StrEnum

from midplan.base.documents import KeyPath


@dataclass(frozen=True)
class Service:
    """A gRPC service. Empty `methods` means that they are not known."""

    name: str
    methods: tuple[str, ...] = ()
    not_idempotent: tuple[str, ...] = ()


class Kind(StrEnum):
    INVALID = "invalid"
    IGNORED_KEY = "ignored-key"
    MATCHES_NOTHING = "matches-nothing"
    SPELLING = "spelling"
    CAPPED_ATTEMPTS = "capped-attempts"
    WAITS_FOR_EVER = "waits-for-ever"
    UNSAFE_RETRY = "unsafe-retry"
    NOTE = "note"


@dataclass(frozen=True)
class Finding:
    kind: Kind
    path: KeyPath
    message: str

    @property
    def hazard(self) -> bool:
        return self.kind is not Kind.NOTE

    @property
    def refuses(self) -> bool:
        """Whether the repair had to guess what was meant, so that no program should run on it."""
        return self.kind in (Kind.INVALID, Kind.IGNORED_KEY, Kind.MATCHES_NOTHING)
