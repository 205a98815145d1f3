"""Faults in the operator's calls to the API server."""

import asyncio
from collections.abc import AsyncIterator

from midplan.chaos.api_proxy import ApiFault, Call
from midplan.chaos.faults.base import Fault
from midplan.chaos.victim import Victim

_LASTS = 3.0
_ON_WRITES = (ApiFault.COMMIT_THEN_FAIL, ApiFault.FAIL_THEN_COMMIT)


class ApiFailure(Fault):
    """The next one to three calls, as the seed says, fail in one of the proxy's ways."""

    needs = ("proxy",)
    run_can_finish = True

    def __init__(self, how: ApiFault) -> None:
        self.name = how.value
        self._how = how

    async def inject(self, victim: Victim) -> AsyncIterator[str]:
        assert victim.proxy
        injection = victim.proxy.inject(self._how, self._hits, 1 + victim.seed % 3)

        async def hit() -> int:
            return injection.hits

        try:
            yield await victim.prove(f"a call met {self.name}", hit)
            # A write that was held back lands only after its caller has gone on.
            await asyncio.sleep(_LASTS * victim.scale)
        finally:
            injection.clear()
        await injection.commit()

    def _hits(self, call: Call) -> bool:
        return call.method != "GET" or self._how not in _ON_WRITES
