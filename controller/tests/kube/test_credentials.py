import asyncio
import json
import socket

import pytest
from kubernetes.aio.config import incluster_config

from midplan.base.errors import UsageError
from midplan.base.pki import Authority
from midplan.kube import Selection, connect, credentials
from midplan.kube.credentials import CredentialSource
from midplan.kube.errors import Unreachable
from midplan.kube.resources import CONFIG_MAPS


@pytest.fixture
def authority(tmp_path):
    (path := tmp_path / "ca.crt").write_bytes(Authority.create("test").certificate)
    return str(path)


@pytest.fixture
def token(tmp_path):
    (path := tmp_path / "token").write_text("one\n")
    return path


@pytest.fixture
def kubeconfig(tmp_path, authority):
    def write(user, server="https://api.invalid"):
        cluster = {"server": server, "certificate-authority": authority}
        config = {
            "clusters": [{"name": "c", "cluster": cluster}],
            "users": [{"name": "u", "user": user}],
            "contexts": [{"name": "x", "context": {"cluster": "c", "user": "u"}}],
            "current-context": "x",
        }
        (path := tmp_path / "kubeconfig").write_text(json.dumps(config))
        return path

    return write


def plugin(script):
    version = "client.authentication.k8s.io/v1"
    answer = {"apiVersion": version, "kind": "ExecCredential", "status": {"token": "exec"}}
    script += f" && echo '{json.dumps(answer)}'"
    return {"exec": {"apiVersion": version, "command": "sh", "args": ["-c", script]}}


async def test_a_token_file_is_read_again_after_a_401_and_connections_are_kept(kubeconfig, token):
    source = CredentialSource(kubeconfig({"tokenFile": str(token)}), None)
    first = await source.get()
    token.write_text("two")
    assert (await source.get()).authorization == "Bearer one"
    source.expire()
    assert (await source.get()).authorization == "Bearer two"
    assert (await source.get()).tls is first.tls


async def test_a_failed_routine_reload_keeps_the_token_until_it_is_refused(
    kubeconfig, token, monkeypatch
):
    monkeypatch.setattr(credentials, "_RELOAD_AFTER", -1)
    monkeypatch.setattr(credentials, "_ROUTINE_WAIT", 60)
    source = CredentialSource(kubeconfig({"tokenFile": str(token)}), None)
    await source.get()
    token.write_text("two")
    assert (await source.get()).authorization == "Bearer two"
    token.unlink()
    assert (await source.get()).authorization == "Bearer two"
    source.expire()
    with pytest.raises(UsageError):
        await source.get()


async def test_callers_share_one_run_of_an_exec_plugin(kubeconfig, tmp_path):
    source = CredentialSource(kubeconfig(plugin(f"echo run >> {tmp_path}/runs")), None)
    loaded = await asyncio.gather(*(source.get() for _ in range(5)))
    assert {each.authorization for each in loaded} == {"Bearer exec"}
    assert (tmp_path / "runs").read_text() == "run\n"


async def test_a_slow_exec_plugin_holds_up_no_call_and_outlasts_its_caller(
    kubeconfig, tmp_path, monkeypatch
):
    monkeypatch.setattr(credentials, "_RELOAD_AFTER", -1)
    monkeypatch.setattr(credentials, "_ROUTINE_WAIT", 0.01)
    (go := tmp_path / "go").touch()
    script = f"until [ -e {go} ]; do sleep 0.01; done; echo run >> {tmp_path}/runs"
    source = CredentialSource(kubeconfig(plugin(script)), None)
    first = await source.get()
    go.unlink()
    assert await asyncio.wait_for(source.get(), 30) is first
    source.expire()
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(source.get(), 0.05)
    go.touch()
    assert await source.get() is not first
    assert (tmp_path / "runs").read_text() == "run\nrun\n"


async def test_a_failed_exec_plugin_is_an_error_and_never_anonymous(kubeconfig):
    with pytest.raises(UsageError, match="neither a token nor"):
        await CredentialSource(kubeconfig(plugin("false")), None).get()


@pytest.mark.parametrize("text", [None, "", "hunter2", "- hunter2", "token: 'hunter2", "a: 1"])
async def test_a_broken_kubeconfig_gets_a_message_that_quotes_none_of_it(tmp_path, text):
    path = tmp_path / "kubeconfig"
    if text is not None:
        path.write_text(text)
    with pytest.raises(UsageError, match="cannot load Kubernetes credentials") as caught:
        await CredentialSource(path, None).get()
    assert "hunter2" not in str(caught.value)


async def test_with_no_kubeconfig_it_uses_the_pods_service_account(monkeypatch, token, authority):
    monkeypatch.delenv("KUBECONFIG", raising=False)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "api.invalid")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", "443")
    monkeypatch.setattr(incluster_config, "SERVICE_TOKEN_FILENAME", str(token))
    monkeypatch.setattr(incluster_config, "SERVICE_CERT_FILENAME", authority)
    loaded = await CredentialSource(None, None).get()
    assert loaded.server == "https://api.invalid:443"
    assert loaded.authorization.lower() == "bearer one"


async def test_a_refused_connection_is_told_from_a_lost_answer(kubeconfig):
    with socket.socket() as ours:  # bound and not listening, so it refuses
        ours.bind(("127.0.0.1", 0))
        path = kubeconfig({"token": "t"}, f"https://127.0.0.1:{ours.getsockname()[1]}")
        async with connect(path, timeout=10) as kube:
            with pytest.raises(Unreachable):
                await anext(kube.watch(CONFIG_MAPS, Selection(), "1"))
