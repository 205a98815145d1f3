"""The witness: an HTTP server that a module under test calls from inside real tofu.

Withholding an answer holds tofu at a known point, lock and all, so a fault is fired by an event
and never by a sleep. An Apply's side effect is a request too, which lets it be counted.
"""

import asyncio
import io
import json
import tarfile
from collections import Counter
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Literal

from aiohttp import web

Gate = Literal["upload", "init", "plan", "apply"]

EFFECT = (
    "import os, urllib.request as r; r.build_opener(r.ProxyHandler({})).open(os.environ['URL'])"
)
"""The Python program that a provisioner runs to call its URL, past any proxy."""


@dataclass
class Visit:
    """One request from tofu to a gate, which is the witness's URL for one step of a run."""

    number: int
    name: str
    gate: str
    held: bool
    world: str
    """For a side effect, this is the count of drifts that its plan had seen."""
    resource: str = ""
    """For a side effect, this is the ID under which the state would record it."""
    outcome: Literal["open", "answered", "hung-up"] = "open"


@dataclass
class Hold:
    """Withholds the answer to the next visit to one gate, until it is released."""

    reached: asyncio.Event = field(default_factory=asyncio.Event)
    released: asyncio.Event = field(default_factory=asyncio.Event)
    visit: Visit | None = None

    @property
    def holding(self) -> bool:
        return self.visit is not None and self.visit.outcome == "open"

    def release(self) -> None:
        self.released.set()


class Witness:
    """One witness serves many Terraform objects, and tells them apart by `name`."""

    def __init__(self) -> None:
        self.url = ""
        self.visits: list[Visit] = []
        self.on_visit: Callable[[Visit], None] = lambda visit: None
        """This is called when a visit starts, and again when it ends."""
        self.artifacts: dict[str, bytes] = {}
        self.delay = 0.0
        """The seconds for which the witness delays a visit that is not held."""
        self._holds: dict[tuple[str, str], Hold] = {}
        self._drifts: Counter[str] = Counter()

    def hold(self, name: str, gate: Gate) -> Hold:
        self._holds[name, gate] = Hold()
        return self._holds[name, gate]

    def drift(self, name: str) -> None:
        """Simulates drift, so that the object's next plan wants to make the side effect again."""
        self._drifts[name] += 1

    def effects(self, name: str) -> list[str]:
        """Returns the outcome of each of the object's side effects so far."""
        return [v.outcome for v in self.visits if (v.name, v.gate) == (name, "apply")]

    def module(self, name: str, *, init_gate: bool = False) -> dict[str, str]:
        """Returns a module that calls the witness in Plan and Apply.

        With `init_gate`, it calls in Init too.
        """
        base = f"{self.url}/{name}"
        text = f"""
data "terraform_remote_state" "world" {{
  backend = "http"
  config  = {{ address = "{base}/plan", retry_max = 0 }}
}}

resource "terraform_data" "effect" {{
  triggers_replace = data.terraform_remote_state.world.outputs.drifts
  provisioner "local-exec" {{
    interpreter = ["python3", "-S", "-c"]
    command     = {json.dumps(EFFECT)}
    environment = {{ URL = "{base}/apply?world=${{self.triggers_replace}}&id=${{self.id}}" }}
  }}
}}
"""
        if init_gate:
            text += f'\nmodule "gate" {{\n  source = "{base}/init?archive=tar.gz"\n}}\n'
        return {"main.tf": text}

    async def handle(self, request: web.Request) -> web.Response:
        name, gate = request.match_info["name"], request.match_info["gate"]
        hold = self._holds.pop((name, gate), None)
        world, resource = request.query.get("world", ""), request.query.get("id", "")
        visit = Visit(len(self.visits), name, gate, hold is not None, world, resource)
        self.visits.append(visit)
        self.on_visit(visit)
        try:
            if hold:
                hold.visit = visit
                hold.reached.set()
                # If the caller hangs up first, the server cancels this handler.
                await hold.released.wait()
            else:
                await asyncio.sleep(self.delay)
            visit.outcome = "answered"
        except asyncio.CancelledError:
            visit.outcome = "hung-up"
            raise
        finally:
            self.on_visit(visit)
        return web.Response(body=self._answer(name, gate))

    def _answer(self, name: str, gate: str) -> bytes:
        if gate == "plan":
            outputs = {"drifts": {"value": self._drifts[name], "type": "number"}}
            state = {"version": 4, "serial": 1, "lineage": name, "outputs": outputs}
            return json.dumps(state).encode()
        if gate == "init":
            return archive({"main.tf": "# Fetching this module is what holds an Init.\n"})
        return self.artifacts[name] if gate == "upload" else b""


@asynccontextmanager
async def serve_witness(address: str, advertised: str = "") -> AsyncIterator[Witness]:
    witness, app = Witness(), web.Application()
    app.router.add_get("/{name}/{gate:upload|init|plan|apply}", witness.handle, allow_head=False)
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.01)
    await runner.setup()
    try:
        await web.TCPSite(runner, address, 0).start()
        witness.url = f"http://{advertised or address}:{runner.addresses[0][1]}"
        yield witness
    finally:
        await runner.cleanup()


def archive(files: Mapping[str, str | bytes]) -> bytes:
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz", compresslevel=1) as tar:
        for name, contents in files.items():
            body = contents.encode() if isinstance(contents, str) else contents
            entry = tarfile.TarInfo(name)
            entry.size = len(body)
            tar.addfile(entry, io.BytesIO(body))
    return packed.getvalue()
