"""An API server in memory behind the real client, for tests on virtual time."""

import asyncio
import json
from contextlib import asynccontextmanager

import pytest

from midplan.kube import Client, Key
from midplan.kube.errors import error_from


class Reply:
    def __init__(self, body=None, feed=None):
        self.body, self.feed, self.content = body, feed, self

    async def read(self):
        return json.dumps(self.body).encode()

    async def readline(self, max_line_length):
        if isinstance(event := await self.feed.get(), Exception):
            raise event
        return b"" if event is None else json.dumps(event).encode() + b"\n"


class FakeApi:
    """Stands in for the Transport. `before(request)` may raise or stall, to make a fault."""

    def __init__(self):
        self.objects = {}  # Objects are stored by plural and Key.
        self.requests = []  # Each is a time, a verb and a request.
        # The latest watch reads this. Put in an event, an error, or None to close the watch.
        self.feed = None
        self.version = 0
        self.before = lambda verb, request: asyncio.sleep(0)

    def put(self, name, plural="configmaps", uid=None, **fields):
        self.version += 1
        metadata = {"namespace": "ns", "name": name, "uid": uid or name}
        raw = fields | {"metadata": metadata | {"resourceVersion": str(self.version)}}
        self.objects[plural, Key("ns", name)] = raw
        return raw

    def send(self, kind, raw):
        self.feed.put_nowait({"type": kind, "object": raw})

    def fail(self, error, *verbs):
        async def before(verb, request):
            if verb in verbs:
                raise error

        self.before = before

    def verbs(self):
        return [verb for _, verb, _ in self.requests]

    @asynccontextmanager
    async def open(self, request, timeout):
        plural, _, name = request.path.rpartition("/namespaces/ns/")[2].partition("/")
        verb = request.method
        if verb == "GET" and not name:
            verb = "WATCH" if "watch" in request.query else "LIST"
        self.requests.append((asyncio.get_running_loop().time(), verb, request))
        await self.before(verb, request)
        if verb == "WATCH":
            self.feed = asyncio.Queue()
            yield Reply(feed=self.feed)
        elif verb == "LIST":
            yield Reply(self._page(plural, request.query))
        else:
            yield Reply(self._one(verb, plural, name, request.body))

    def _page(self, plural, query):
        items = [raw for (kind, _), raw in self.objects.items() if kind == plural]
        start = int(query.get("continue", 0))
        end = start + int(query["limit"])
        more = {"continue": str(end)} if end < len(items) else {}
        return {
            "items": items[start:end],
            "metadata": {"resourceVersion": str(self.version)} | more,
        }

    def _one(self, verb, plural, name, body):
        name = name or body["metadata"]["name"]
        stored = self.objects.get((plural, Key("ns", name)))
        if verb == "POST":
            if stored:
                raise error_from(409, {"reason": "AlreadyExists"})
            return self.put(name, plural, **body)
        if not stored:
            raise error_from(404, {})
        if verb == "GET":
            return stored
        if verb == "PATCH":
            return self.put(name, plural, **(stored | body))
        if body["metadata"]["resourceVersion"] != stored["metadata"]["resourceVersion"]:
            raise error_from(409, {})
        return self.put(name, plural, **body)


@pytest.fixture
def api():
    return FakeApi()


@pytest.fixture
def kube(api):
    return Client(api)


@pytest.fixture
async def spawn():
    """Starts a task that is cancelled when the test ends."""
    tasks = []

    def start(work):
        tasks.append(asyncio.create_task(work))
        return tasks[-1]

    yield start
    for task in tasks:
        task.cancel()
    if tasks:
        await asyncio.wait(tasks, timeout=5)
    await asyncio.gather(*(task for task in tasks if task.done()), return_exceptions=True)
