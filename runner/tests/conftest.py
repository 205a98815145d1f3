"""The real runner in a subprocess, with real tofu and an `http` back end that a test can hold."""

import asyncio
import hashlib
import json
import os
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from pathlib import Path

import grpc
import pytest
from aiohttp import web
from grpc_status import rpc_status

from midplan.base.pki import Authority
from midplan.cluster.binaries import ensure_binaries
from midplan.cluster.waiting import poll
from midplan.proto.v1 import runner_pb2 as pb
from midplan.proto.v1.runner_pb2_grpc import RunnerStub

PATIENCE = 60
AUTHORITY = Authority.create("test")
CONTROLLER = AUTHORITY.issue("midplan-controller", client=True, hosts=["midplan-controller"])
SERVER = AUTHORITY.issue("runner-a", server=True, hosts=["127.0.0.1"])
EMPTY_STATE = {"version": 4, "serial": 1, "lineage": "held", "outputs": {}, "resources": []}


async def until(condition: Callable[[], object]) -> None:
    await poll(condition, "the condition did not hold", within=PATIENCE, every=0.005)


class Backend:
    """tofu's `http` back end, and a gate that holds whoever comes to it until it is opened."""

    def __init__(self) -> None:
        self.url = ""
        self.state: dict | None = None
        self.lock: dict | None = None
        self.refused: set[str] = set()
        self.authorization = ""
        self.lock_refusals = 0
        self.arrivals = 0
        self.gate = asyncio.Event()
        self.answers = asyncio.Event()
        self.answers.set()

    @property
    def hcl(self) -> str:
        keys = ("address", "lock_address", "unlock_address")
        addresses = "".join(f'{key} = "{self.url}/state"\n' for key in keys)
        return f'backend "http" {{\n{addresses}retry_max = 0\n}}'

    @property
    def held_plan(self) -> str:
        return f"""data "terraform_remote_state" "gate" {{
          backend = "http"
          config  = {{ address = "{self.url}/gate" }}
        }}"""

    @property
    def held_apply(self) -> str:
        fetch = f"import urllib.request as u; u.urlopen('{self.url}/gate')"
        return f"""resource "terraform_data" "first" {{}}
        resource "terraform_data" "held" {{
          depends_on = [terraform_data.first]
          provisioner "local-exec" {{
            interpreter = ["{sys.executable}", "-S", "-c"]
            command     = "{fetch}"
          }}
        }}
        output "done" {{ value = true }}"""

    @property
    def resources(self) -> set[str]:
        return {resource["name"] for resource in (self.state or {}).get("resources", [])}

    async def arrival(self, count: int = 1) -> None:
        await until(lambda: self.arrivals >= count)

    async def handle(self, request: web.Request) -> web.Response:
        body = json.loads(await request.read() or "{}")
        self.authorization = request.headers.get("Authorization", "")
        if request.path == "/gate":
            self.arrivals += 1
            await self.gate.wait()
            return web.json_response(EMPTY_STATE)
        await self.answers.wait()
        if request.method in self.refused:
            return web.Response(status=400)
        match request.method:
            case "GET":
                return web.json_response(self.state) if self.state else web.Response(status=404)
            case "POST":
                self.state = body
            case "LOCK" if self.lock is None:
                self.lock = body
            case "UNLOCK" if self.lock and self.lock["ID"] == body["ID"]:
                self.lock = None
            case _:
                self.lock_refusals += 1
                return web.json_response(self.lock, status=423)
        return web.Response()


class Runner:
    def __init__(self, process, port: int, work_dir: Path, stack: AsyncExitStack) -> None:
        self.process = process
        self.port = port
        self.work_dir = work_dir
        self.stderr = ""
        self._stack = stack
        self._reader = asyncio.create_task(self._read())
        stack.push_async_callback(self._kill)
        self.channel = self.dial()
        self.stub = RunnerStub(self.channel)

    def dial(self, pair=CONTROLLER, options=()) -> grpc.aio.Channel:
        keys = (pair.key, pair.certificate) if pair else ()
        channel = grpc.aio.secure_channel(
            f"127.0.0.1:{self.port}",
            grpc.ssl_channel_credentials(AUTHORITY.certificate, *keys),
            [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1), *options],
        )
        self._stack.push_async_callback(channel.close)
        return channel

    def events(self, event: str, **fields) -> list[dict]:
        lines = (json.loads(line) for line in self.stderr.splitlines() if line.startswith("{"))
        return [line for line in lines if line.items() >= {"event": event, **fields}.items()]

    @property
    def commands(self) -> list[str]:
        return [line["command"] for line in self.events("tofu.started")]

    async def logged(self, event: str, count: int = 1, **fields) -> dict:
        await until(lambda: len(self.events(event, **fields)) >= count)
        return self.events(event, **fields)[count - 1]

    async def exit_status(self) -> int:
        async with asyncio.timeout(PATIENCE):
            await self._reader
            return await self.process.wait()

    async def upload(self, files: dict[str, str | bytes]) -> pb.UploadReply:
        blobs = {n: c.encode() if isinstance(c, str) else c for n, c in files.items()}
        manifest = pb.Manifest()
        for name, blob in blobs.items():
            digest = f"sha256:{hashlib.sha256(blob).hexdigest()}"
            archive = name.endswith(".tar.gz")
            manifest.files.add(name=name, length=len(blob), digest=digest, archive=archive)
        chunk = pb.UploadRequest(chunk=b"".join(blobs.values()))
        return await self.stub.Upload([pb.UploadRequest(manifest=manifest), chunk])

    async def prepare(self, module: str | dict, **init) -> pb.InitReply:
        await self.upload({"main.tf": module} if isinstance(module, str) else module)
        return await self.stub.Init(pb.InitRequest(**init))

    def plan(self, run_id: str = "run-1", **fields):
        return self.stub.Plan(pb.PlanRequest(run_id=run_id, **fields), timeout=PATIENCE)

    def apply(self, run_id: str = "run-1", **fields):
        return self.stub.Apply(pb.ApplyRequest(run_id=run_id, **fields), timeout=PATIENCE)

    async def code(self, call) -> str:
        try:
            await call
        except grpc.aio.AioRpcError as error:
            return error.code().name
        return "OK"

    async def failure(self, call, kind: str, code: str = "FAILED_PRECONDITION") -> pb.Failure:
        with pytest.raises(grpc.aio.AioRpcError) as raised:
            await call
        assert raised.value.code().name == code, raised.value.details()
        failure = pb.Failure()
        assert rpc_status.from_call(raised.value).details[0].Unpack(failure)
        assert pb.Failure.Kind.Name(failure.kind) == kind, failure.message
        return failure

    async def _read(self) -> None:
        while line := await self.process.stderr.readline():
            self.stderr += line.decode()

    async def _kill(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        await self.exit_status()
        print(self.stderr)


@pytest.fixture(scope="session")
def tofu_folder() -> Path:
    return ensure_binaries()


@pytest.fixture
def authority() -> Authority:
    return AUTHORITY


@pytest.fixture(name="until")
def until_fixture():
    return until


@pytest.fixture
async def backend():
    backend = Backend()
    server = web.ServerRunner(web.Server(backend.handle), shutdown_timeout=1)
    await server.setup()
    await web.TCPSite(server, "127.0.0.1", 0).start()
    backend.url = f"http://127.0.0.1:{server.addresses[0][1]}"
    yield backend
    backend.gate.set()
    await server.cleanup()


@pytest.fixture
async def start(tmp_path_factory, tofu_folder):
    """Starts a runner with extra flags and variables, and waits until it listens or exits."""

    async def start(*flags: str, wait: bool = True, **env: str) -> Runner:
        folder = tmp_path_factory.mktemp("runner")
        (folder / "ca.crt").write_bytes(AUTHORITY.certificate)
        (folder / "tls.crt").write_bytes(SERVER.certificate)
        (folder / "tls.key").write_bytes(SERVER.key)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        process = await asyncio.create_subprocess_exec(
            Path(sys.executable).with_name("midplan-runner"),
            *("--host", "127.0.0.1", "--port", str(port)),
            *("--tls-dir", folder, "--work-dir", folder / "work", *flags),
            env={"PATH": f"{tofu_folder}:{os.defpath}", **env},
            stderr=asyncio.subprocess.PIPE,
            start_new_session=True,
            limit=1 << 20,
        )
        runner = Runner(process, port, folder / "work", stack)
        if wait:
            await until(lambda: runner.events("runner.listening") or process.returncode is not None)
        return runner

    grpc.aio.init_grpc_aio()
    async with AsyncExitStack() as stack:
        yield start


@pytest.fixture
async def runner(start) -> Runner:
    return await start()
