"""Downloads, from a channel on loopback into a cache of the test's own."""

import asyncio
import hashlib
import http.server
import io
import json
import subprocess
import sys
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from midplan.base.errors import MidplanError, UsageError
from midplan.cluster import binaries
from midplan.cluster.binaries import (
    PROGRAMS,
    TOFU_VERSION,
    Package,
    ensure_binaries,
    ensure_providers,
    fetch_binaries,
    fetch_tofu,
)
from midplan.testbed.settings import TestbedSettings


class Channel:
    """Serves `files`, and lists the names that it is `asked` for. It answers only while `open`."""

    def __init__(self):
        self.files, self.records, self.asked = {}, {}, []
        self.open = threading.Event()
        self.open.set()

    def publish(self, name, version, programs, build=0):
        """Each program's text is the name of its package's file."""
        file = f"{name}-{version}-{build}.tar.bz2"
        index = {"name": name, "version": version, "build": str(build), "build_number": build}
        members = {f"bin/{program}": file for program in programs}
        members |= {"info/files": "\n".join(members), "info/index.json": json.dumps(index)}
        buffer = io.BytesIO()
        with tarfile.open(fileobj=buffer, mode="w:bz2") as archive:
            for path, text in members.items():
                member = tarfile.TarInfo(path)
                member.size = len(text)
                archive.addfile(member, io.BytesIO(text.encode()))
        content = self.files[file] = buffer.getvalue()
        package = Package(file, hashlib.sha256(content).hexdigest(), len(content))
        self.records[file] = index | {"sha256": package.sha256, "size": package.size}
        self.files["repodata.json"] = json.dumps({"packages": self.records}).encode()
        return package


@pytest.fixture
def channel(tmp_path, monkeypatch):
    channel = Channel()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.name = self.path.rpartition("/")[2]
            channel.asked.append(self.name)
            channel.open.wait(60)
            self.send_response(200 if self.name in channel.files else 404)
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(channel.files.get(self.name, b""))

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(binaries, "CHANNEL", f"http://127.0.0.1:{server.server_port}/channel")
        pinned = channel.publish("all", "1", [*PROGRAMS, "unused"])
        monkeypatch.setattr(binaries, "BINARIES", (pinned,))
        yield channel
        channel.open.set()
        server.shutdown()


def cached(tmp_path):
    return {path.name for path in (tmp_path / "midplan").iterdir() if path.suffix != ".lock"}


def test_two_callers_at_once_fetch_once(channel, tmp_path):
    with ThreadPoolExecutor(2) as pool:
        (folder,) = set(pool.map(lambda _: ensure_binaries(), range(2)))
    assert folder.is_relative_to(tmp_path)
    assert {path.name for path in folder.iterdir()} == set(PROGRAMS)
    assert len(channel.asked) == 1


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"sha256": "0" * 64}, "hash mismatch"), ({"file": "x-1-0.conda"}, "404")],
)
def test_a_bad_download_names_its_cause_and_keeps_nothing(
    channel, tmp_path, monkeypatch, change, cause
):
    monkeypatch.setattr(binaries, "BINARIES", (replace(binaries.BINARIES[0], **change),))
    with pytest.raises(MidplanError, match=f"{cause}.*download.log"):
        ensure_binaries()
    assert cached(tmp_path) == {"download.log"}


async def test_a_download_that_writes_on_after_its_cancellation_cannot_spoil_the_next(channel):
    abandoned = []

    async def cancelled(staging):
        abandoned.append(staging)
        raise asyncio.CancelledError

    async def fill(staging):
        (abandoned[0] / "stray").mkdir(parents=True)
        return staging

    with pytest.raises(asyncio.CancelledError):
        await binaries._cached("bin", "key", cancelled)
    assert list((await binaries._cached("bin", "key", fill)).iterdir()) == []


def test_what_a_killed_fetch_left_is_discarded(channel, tmp_path):
    folder = ensure_binaries()
    folder.rename(folder.with_suffix(".partial"))
    (folder.with_suffix(".partial") / "prefix").mkdir()
    assert (ensure_binaries() / "etcd").exists()
    assert (len(channel.asked), cached(tmp_path)) == (2, {folder.name})


async def test_a_cancelled_download_ends_at_once_and_frees_the_lock(channel, tmp_path):
    channel.open.clear()
    download = asyncio.create_task(fetch_binaries())
    async with asyncio.timeout(30):
        while not channel.asked:
            await asyncio.sleep(0.01)
        download.cancel()
        await asyncio.wait([download])
        assert (download.cancelled(), cached(tmp_path)) == (True, set())
        channel.open.set()
        assert (await fetch_binaries() / "etcd").exists()


def test_the_folders_that_the_first_release_filled_are_used_as_they_are(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(binaries, "_install", None)
    folders = [
        tmp_path / "midplan" / name for name in ("bin-5f8842b035e7", "providers-4f90f8d2b174")
    ]
    for folder in folders:
        folder.mkdir(parents=True)
    assert [ensure_binaries(), ensure_providers()] == folders


async def test_the_default_tofu_is_the_pinned_one_whatever_the_channel_lists(channel):
    channel.publish("opentofu", TOFU_VERSION, ["tofu"])
    assert (await fetch_tofu(TOFU_VERSION)).read_text() == "all-1-0.tar.bz2"
    assert channel.asked == ["all-1-0.tar.bz2"]


async def test_each_other_tofu_is_its_newest_build_and_is_looked_up_once(channel):
    for version, build in ("1.9.1", 0), ("1.9.1", 10), ("1.9.1", 2), ("1.9.2", 0):
        channel.publish("opentofu", version, ["tofu"], build)
    assert (await fetch_tofu("1.9.2")).read_text() == "opentofu-1.9.2-0.tar.bz2"
    assert (await fetch_tofu("1.9.1")).read_text() == "opentofu-1.9.1-10.tar.bz2"
    channel.asked.clear()
    await fetch_tofu("1.9.1")
    assert channel.asked == []


async def test_another_tofu_must_have_the_hash_that_the_channel_lists(channel):
    one, other = (channel.publish("opentofu", version, ["tofu"]) for version in ("1.9.1", "1.9.2"))
    channel.files[one.file] = channel.files[other.file]
    with pytest.raises(MidplanError, match="hash mismatch"):
        await fetch_tofu("1.9.1")


@pytest.mark.parametrize("wanted", ["1.9", "latest", "9.9.9"])
async def test_a_tofu_that_cannot_be_had_is_refused_with_those_that_can(channel, tmp_path, wanted):
    for version in "1.10.0", "1.9.1":
        channel.publish("opentofu", version, ["tofu"])
    with pytest.raises(UsageError, match=rf"VERSION={wanted}: .*Choose from: 1.9.1, 1.10.0$"):
        await fetch_tofu(wanted)
    assert cached(tmp_path) == set()


async def test_a_channel_with_no_index_is_a_failed_download(channel):
    channel.files["repodata.json"] = b"<html>"
    with pytest.raises(MidplanError, match="the download failed"):
        await fetch_tofu("1.9.1")


def test_the_version_setting_takes_a_tag_as_people_copy_it_and_never_a_path(monkeypatch):
    monkeypatch.setenv("MIDPLAN_TOFU_VERSION", " V1.9.1\r")
    assert TestbedSettings.load().tofu_version == "1.9.1"
    for wrong in "../bin", ">=1.9", "1.9.1 1.10.0", "1" * 300:
        monkeypatch.setenv("MIDPLAN_TOFU_VERSION", wrong)
        with pytest.raises(UsageError, match=f"MIDPLAN_TOFU_VERSION=.*such as {TOFU_VERSION}"):
            TestbedSettings.load()


def test_another_platform_is_refused(monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: "aarch64")
    with pytest.raises(MidplanError, match=r"needs Linux on x86-64.*aarch64"):
        ensure_binaries()


def test_a_warm_cache_costs_no_heavy_import():
    ensure_binaries()
    script = (
        "import sys; from midplan.cluster.binaries import ensure_binaries; ensure_binaries();"
        "assert not {'rattler', 'filelock', 'kubernetes'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)
