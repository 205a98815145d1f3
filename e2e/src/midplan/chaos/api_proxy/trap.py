"""A trap holds one of an operator's writes in the proxy, so that a fault can decide its fate."""

import asyncio
from collections.abc import Callable

from midplan.base.errors import MidplanError
from midplan.chaos.api_proxy.calls import Call, Reply
from midplan.chaos.api_proxy.server import Send
from midplan.chaos.points import Write


class Trap:
    call: Call
    """The call that was caught."""

    def __init__(self, matches: Callable[[Write], bool]) -> None:
        self.write: Write | None = None
        self.applied: Reply | None = None
        """What the server said, once the fault has applied the write."""
        self.on_repeat: Callable[[], Reply | None] = lambda: None
        """Gives the reply to a later write that matches, or None to let it through."""
        self._matches, self._caller_waits = matches, True
        self._reply: asyncio.Future[Reply] = asyncio.get_running_loop().create_future()

    async def intercept(
        self, call: Call, write: Write, send: Send, on_caught: Callable[[], None]
    ) -> Reply | None:
        """The wait has no deadline, because it ends with the trial, or when the caller leaves."""
        if not self._matches(write):
            return None
        if self.write:
            return self.on_repeat()
        self.call, self.write, self._send = call, write, send
        on_caught()
        try:
            return await asyncio.shield(self._reply)
        finally:
            self._caller_waits = False

    async def apply(self) -> Reply:
        """Sends the write to the server. Its caller hears nothing yet."""
        if not self._caller_waits:  # It may have tried again, and the write would be made twice.
            raise MidplanError(f"the operator hung up while {self.write} was held")
        self.applied = await self._send(self.call)
        return self.applied

    def answer(self, reply: Reply) -> None:
        if not self._reply.done():
            self._reply.set_result(reply)
