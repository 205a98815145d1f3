"""Fetching, against a channel on loopback."""

import hashlib
import http.server
import io
import subprocess
import sys
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from midplan.base.errors import MidplanError
from midplan.cluster import binaries, download
from midplan.cluster.binaries import PROGRAMS, Package, ensure_binaries


@pytest.fixture
def requests(tmp_path, monkeypatch):
    """Pins one package that holds every program, and lists the paths that are asked for."""
    buffer, asked = io.BytesIO(), []
    with tarfile.open(fileobj=buffer, mode="w:bz2") as archive:
        for program in PROGRAMS:
            archive.addfile(tarfile.TarInfo(f"bin/{program}"))
    content = buffer.getvalue()
    package = Package("all-1-0.tar.bz2", hashlib.sha256(content).hexdigest(), len(content))

    class Channel(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(200 if self.path.endswith(package.file) else 404)
            self.end_headers()
            self.wfile.write(content)

    with http.server.HTTPServer(("127.0.0.1", 0), Channel) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(binaries, "BINARIES", (package,))
        monkeypatch.setattr(
            download, "channel_url", lambda: f"http://127.0.0.1:{server.server_port}"
        )
        yield asked
        server.shutdown()


def test_two_callers_at_once_fetch_once(requests, tmp_path):
    with ThreadPoolExecutor(2) as pool:
        (folder,) = set(pool.map(lambda _: ensure_binaries(), range(2)))
    assert folder.is_relative_to(tmp_path)
    assert {path.name for path in folder.iterdir()} == set(PROGRAMS)
    assert len(requests) == 1


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"sha256": "0" * 64}, "not the pinned"), ({"file": "x-1-0.conda"}, "404")],
)
def test_a_bad_download_names_its_cause_and_keeps_nothing(
    requests, tmp_path, monkeypatch, change, cause
):
    monkeypatch.setattr(binaries, "BINARIES", (replace(binaries.BINARIES[0], **change),))
    with pytest.raises(MidplanError, match=f"{cause}.*download.log"):
        ensure_binaries()
    assert {path.name for path in (tmp_path / "midplan").iterdir()} == {"bin.lock", "download.log"}


def test_what_a_killed_fetch_left_is_discarded(requests):
    folder = ensure_binaries()
    folder.rename(folder.with_suffix(".partial"))
    (folder.with_suffix(".partial") / "unpacked").mkdir()
    assert (ensure_binaries() / "etcd").exists()
    assert len(requests) == 2


def test_another_platform_is_refused(monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: "aarch64")
    with pytest.raises(MidplanError, match=r"needs Linux on x86-64.*aarch64"):
        ensure_binaries()


def test_a_warm_cache_costs_no_heavy_import():
    ensure_binaries()
    script = (
        "import sys; from midplan.cluster.binaries import ensure_binaries; ensure_binaries();"
        "assert not {'rattler', 'kubernetes'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)
