"""The client over real sockets: a small API server and an HTTP proxy, both on loopback."""

import asyncio
import base64
import json
import socket
import ssl
from contextlib import AsyncExitStack, suppress

import pytest
from aiohttp import web

from midplan.base.errors import UsageError
from midplan.base.pki import Authority
from midplan.kube import ApiError, Key, Selection, connect, transport
from midplan.kube.errors import Unreachable
from midplan.kube.resources import CONFIG_MAPS

KEY = Key("ns", "a")
AUTHORITY = Authority.create("test")


class Network:
    """The API server answers a watch with `chunks`. The proxy records each CONNECT in `tunnels`."""

    def __init__(self, folder, stack):
        self.folder, self.stack = folder, stack
        self.chunks, self.tunnels = [], []
        pair = AUTHORITY.issue("server", server=True, hosts=["127.0.0.1"])
        (folder / "ca.crt").write_bytes(AUTHORITY.certificate)
        (folder / "server.pem").write_bytes(pair.certificate + pair.key)
        self.tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        self.tls.load_cert_chain(folder / "server.pem")

    async def start_api_server(self):
        runner = web.ServerRunner(web.Server(self.answer, access_log=None), shutdown_timeout=0.1)
        await runner.setup()
        self.stack.push_async_callback(runner.cleanup)
        await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=self.tls).start()
        self.port = runner.addresses[0][1]

    async def answer(self, request):
        if "watch" not in request.query:
            return web.json_response({"headers": dict(request.headers)})
        response = web.StreamResponse()
        await response.prepare(request)
        for chunk in self.chunks:
            await response.write(chunk)
        return response

    async def start_proxy(self, scheme):
        tls = self.tls if scheme == "https" else None
        server = await asyncio.start_server(self.tunnel, "127.0.0.1", 0, ssl=tls)
        self.stack.callback(server.close)
        return f"127.0.0.1:{server.sockets[0].getsockname()[1]}"

    async def tunnel(self, reader, writer):
        request = (await reader.readuntil(b"\r\n\r\n")).decode()
        self.tunnels.append(request)
        if f"Basic {base64.b64encode(b'me:hunter2').decode()}" not in request:
            writer.write(b"HTTP/1.1 407 Proxy Authentication Required\r\n\r\n")
            writer.close()
            return
        from_server, to_server = await asyncio.open_connection("127.0.0.1", self.port)
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        await asyncio.gather(relay(reader, to_server), relay(from_server, writer))

    def connect(self, proxy_url=None):
        cluster = {"server": f"https://127.0.0.1:{self.port}", "certificate-authority": "ca.crt"}
        if proxy_url is not None:
            cluster["proxy-url"] = proxy_url
        config = {
            "clusters": [{"name": "c", "cluster": cluster}],
            "users": [{"name": "u", "user": {"token": "secret-token"}}],
            "contexts": [{"name": "x", "context": {"cluster": "c", "user": "u"}}],
            "current-context": "x",
        }
        (path := self.folder / "kubeconfig").write_text(json.dumps(config))
        return connect(path, timeout=60)

    async def watch(self, proxy_url=None):
        async with self.connect(proxy_url) as kube:
            return [body async for _, body in kube.watch(CONFIG_MAPS, Selection(), "1")][1:]


async def relay(reader, writer):
    with suppress(OSError):
        while chunk := await reader.read(65536):
            writer.write(chunk)
    writer.close()


def event(body):
    return json.dumps({"type": "ADDED", "object": body}).encode() + b"\n"


@pytest.fixture
async def network(tmp_path):
    async with AsyncExitStack() as stack:
        network = Network(tmp_path, stack)
        await network.start_api_server()
        yield network


async def test_events_are_whole_however_they_are_cut_and_a_torn_last_one_is_dropped(network):
    stream = event({"n": 1}) + b"\n" + event({"n": 2}) + event({"n": 3})[:-5]
    network.chunks = [stream[start : start + 7] for start in range(0, len(stream), 7)]
    assert await network.watch() == [{"n": 1}, {"n": 2}]


async def test_a_full_config_map_that_json_makes_six_times_as_long_is_one_event(network):
    body = {"data": {"a": "\x01" * 2**20}}
    network.chunks = [event(body)]
    assert len(network.chunks[0]) > 6 * 2**20
    assert await network.watch() == [body]


async def test_an_endless_event_is_refused(network, monkeypatch):
    monkeypatch.setattr(transport, "MAX_LINE", 2**20)
    network.chunks = [b"a" * 2**20, b"a"]
    with pytest.raises(ApiError, match="over the limit of 1 MiB"):
        await network.watch()


@pytest.mark.parametrize("scheme", ["http", "https"])
async def test_calls_and_watches_go_through_the_kubeconfigs_proxy(network, scheme):
    proxy_url = f"{scheme}://me:hunter2@{await network.start_proxy(scheme)}"
    async with network.connect(proxy_url) as kube:
        headers = (await kube.get(CONFIG_MAPS, KEY))["headers"]
    assert headers["Authorization"] == "Bearer secret-token"
    assert "Proxy-Authorization" not in headers
    network.chunks = [event({"n": 1})]
    assert await network.watch(proxy_url) == [{"n": 1}]
    assert len(network.tunnels) == 2
    for request in network.tunnels:
        assert request.startswith(f"CONNECT 127.0.0.1:{network.port} ")
        assert "secret-token" not in request


@pytest.mark.parametrize("proxy_url", [None, ""])
async def test_without_a_proxy_url_no_proxy_is_used(network, monkeypatch, proxy_url):
    monkeypatch.setenv("HTTPS_PROXY", f"http://{await network.start_proxy('http')}")
    network.chunks = [event({"n": 1})]
    assert await network.watch(proxy_url) == [{"n": 1}]
    assert network.tunnels == []


async def test_a_proxy_that_refuses_or_is_down_is_named_without_its_password(network):
    with socket.socket() as closed:  # A socket that is bound and does not listen refuses everyone.
        closed.bind(("127.0.0.1", 0))
        causes = {
            await network.start_proxy("http"): "proxy-url answered 407",
            f"127.0.0.1:{closed.getsockname()[1]}": "proxy-url is unreachable",
        }
        for address, cause in causes.items():
            with pytest.raises(Unreachable, match=cause) as caught:
                await network.watch(f"http://me:hunter3@{address}")
            assert "hunter3" not in str(caught.value)


@pytest.mark.parametrize(
    ("start", "message"),
    [
        ("socks5://", r"proxy-url .* is a socks5 proxy.*Use an http:// or https:// proxy"),
        ("SOCKS5H://", "is a socks5h proxy"),
        ("ftp://", "proxy-url .* is not valid.*http://HOST:PORT"),
        ("", "proxy-url .* is not valid"),
    ],
)
async def test_any_other_proxy_is_refused_by_name_before_anything_is_sent(network, start, message):
    with pytest.raises(UsageError, match=message) as caught:
        await network.watch(f"{start}me:hunter2@{await network.start_proxy('http')}")
    assert "hunter2" not in str(caught.value)
    assert network.tunnels == []
