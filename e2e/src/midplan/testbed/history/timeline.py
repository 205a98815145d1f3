"""A history in the making."""

import asyncio
from collections.abc import Callable

from midplan.base.errors import MidplanError
from midplan.testbed.history.entries import Entry, Kind, Lane, class_of, first_of

MOST_ENTRIES = 50_000


class Timeline:
    def __init__(self, on_entry: Callable[[Entry], None] = lambda entry: None) -> None:
        self.entries: list[Entry] = []
        self._on_entry = on_entry
        self._clock = asyncio.get_running_loop().time
        self._began = self._clock()
        self._grew = asyncio.Event()
        self._error: MidplanError | None = None

    def now(self) -> float:
        return round(self._clock() - self._began, 3)

    def add(self, entry: Entry) -> None:
        """Appends the entry, with the present time."""
        if len(self.entries) >= MOST_ENTRIES and entry.lane != "fault":
            problem = f"the trial recorded over {MOST_ENTRIES:,} facts, which is the limit"
            self.fail(
                MidplanError(f"{problem}. Is the operator in a hot loop? If not, give it less")
            )
            return
        self.entries.append(entry.model_copy(update={"t": self.now()}))
        self._on_entry(self.entries[-1])
        self._grew.set()

    def note(self, lane: Lane, kind: Kind, text: str) -> None:
        """Adds an entry that has no fields beyond its text."""
        self.add(class_of(kind)(lane=lane, kind=kind, text=text))

    def last(self, *kinds: Kind) -> Entry | None:
        return first_of(reversed(self.entries), *kinds)

    def fail(self, error: MidplanError) -> None:
        """Makes `until` raise the error. This is how a watch's handler ends a trial."""
        self._error = self._error or error
        self._grew.set()

    async def until(self, holds: Callable[[], object], *, within: float) -> bool:
        """Checks `holds` after each new entry until it is true.

        It returns False if time runs out.
        """
        try:
            async with asyncio.timeout(within):
                while not self._error and not holds():
                    self._grew.clear()
                    await self._grew.wait()
                    # A long history is checked less often, to take no greater share of time.
                    await asyncio.sleep(len(self.entries) // 1000 / 100)
        except TimeoutError:
            return False
        if self._error:
            raise self._error
        return True
