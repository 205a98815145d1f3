"""The folder works in a project that has nothing else of midplan."""

import asyncio
import shutil
from importlib import metadata
from pathlib import Path

import midplan.link

NEEDS = ("grpcio", "grpcio-health-checking", "pydantic")
THEY_NEED = (
    "protobuf",
    "pydantic-core",
    "annotated-types",
    "typing-extensions",
    "typing-inspection",
)

PROGRAM = """
import asyncio, importlib.util, sys
from podcalls import Endpoint, WorkerLost, dial

class Stub:
    def __init__(self, channel):
        self.Plan = channel.unary_unary("/midplan.proto.v1.Runner/Plan")

async def main():
    async with dial(Endpoint.insecure(sys.argv[1], int(sys.argv[2]))) as link:
        await link.ready(30)
        print(await link.stub(Stub).Plan(b"ok"))
        try:
            await link.stub(Stub).Plan(b"hang")
        except WorkerLost as lost:
            print(lost.code)

print([importlib.util.find_spec(name) for name in ("midplan", "yaml")])
asyncio.run(main())
"""


async def test_a_copy_under_another_name_calls_a_worker_and_outlives_it(
    unstarted, python, tmp_path
):
    shutil.copytree(Path(midplan.link.__file__).parent, tmp_path / "podcalls")
    (tmp_path / "main.py").write_text(PROGRAM)
    for name in (*NEEDS, *THEY_NEED):
        package = metadata.distribution(name)
        for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            (tmp_path / top).symlink_to(package.locate_file(top))
    await unstarted.listen(tls=False)
    host, port = unstarted.endpoint.host, str(unstarted.endpoint.port)
    # With -E and -S, Python finds only the standard library and the project's own folder.
    program = await python("-E", "-S", tmp_path / "main.py", host, port)
    assert [await unstarted.said(), await unstarted.said()] == ["attempt 1"] * 2
    await unstarted.kill()
    output, _ = await asyncio.wait_for(program.communicate(), 30)
    assert output.decode().splitlines() == ["[None, None]", "b'done'", "UNAVAILABLE"]
