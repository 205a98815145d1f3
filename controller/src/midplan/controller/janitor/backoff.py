"""How often an owner's pods may be recycled.

The count belongs to the owner, because each recycled pod comes back as a new object.
"""

from collections import OrderedDict
from typing import NamedTuple

LONGEST_PAUSE = 3600.0
MAX_OWNERS = 4096


class _Pause(NamedTuple):
    seconds: float
    ends: float


class OwnerBackoff:
    """The pause doubles with each recycling, and starts over after a quiet spell."""

    def __init__(self, first: float) -> None:
        self._first = first
        self._longest = max(first, LONGEST_PAUSE)
        self._pauses: OrderedDict[str, _Pause] = OrderedDict()

    def remaining(self, owner: str, now: float) -> float:
        pause = self._pauses.get(owner)
        return max(pause.ends - now, 0.0) if pause else 0.0

    def start(self, owner: str, now: float) -> None:
        last = self._pauses.pop(owner, None)
        seconds = self._first
        if last and now < last.ends + self._longest:
            seconds = min(2 * last.seconds, self._longest)
        self._pauses[owner] = _Pause(seconds, now + seconds)
        if len(self._pauses) > MAX_OWNERS:  # owners are not watched, so we never see one go
            self._pauses.popitem(last=False)
