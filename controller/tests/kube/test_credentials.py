import asyncio
import json
import os
import socket
from contextlib import aclosing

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


def plugin(script, **status):
    version = "client.authentication.k8s.io/v1"
    answer = {"apiVersion": version, "kind": "ExecCredential", "status": {"token": "exec"} | status}
    script += f" && echo '{json.dumps(answer)}'"
    return {"exec": {"apiVersion": version, "command": "sh", "args": ["-c", script]}}


def changed(**keys):
    return {"exec": plugin("true")["exec"] | keys}


async def test_a_token_file_is_read_again_after_a_401_and_connections_are_kept(kubeconfig, token):
    source = CredentialSource(kubeconfig({"tokenFile": str(token)}), None)
    first = await source.get()
    token.write_text("two")
    assert (await source.get()).authorization == "Bearer one"
    source.expire(first)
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
    kept = await source.get()
    assert kept.authorization == "Bearer two"
    source.expire(kept)
    with pytest.raises(UsageError):
        await source.get()


async def test_callers_share_one_run_of_an_exec_plugin(kubeconfig, tmp_path):
    source = CredentialSource(kubeconfig(plugin(f"echo run >> {tmp_path}/runs")), None)
    loaded = await asyncio.gather(*(source.get() for _ in range(5)))
    assert {each.authorization for each in loaded} == {"Bearer exec"}
    assert (tmp_path / "runs").read_text() == "run\n"


async def test_a_slow_exec_plugin_outlasts_its_caller(kubeconfig, tmp_path):
    go = tmp_path / "go"
    script = f"until [ -e {go} ]; do sleep 0.01; done; echo run >> {tmp_path}/runs"
    source = CredentialSource(kubeconfig(plugin(script)), None)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(source.get(), 0.05)
    go.touch()
    await source.get()
    assert (tmp_path / "runs").read_text() == "run\n"


async def test_a_slow_routine_reload_holds_up_no_call(kubeconfig, monkeypatch):
    monkeypatch.setattr(credentials, "_RELOAD_AFTER", -1)
    monkeypatch.setattr(credentials, "_ROUTINE_WAIT", 0.01)
    async with aclosing(CredentialSource(kubeconfig({"token": "t"}), None)) as source:
        first = await source.get()
        kubeconfig(plugin("exec sleep 600"))
        assert await asyncio.wait_for(source.get(), 30) is first


@pytest.mark.parametrize(
    ("expires", "runs"), [(None, 1), ("2999-01-01T00:00:00Z", 1), ("2001-01-01T00:00:00Z", 3)]
)
@pytest.mark.parametrize("reload_after", [-1, 3600])
async def test_an_exec_plugins_answer_is_kept_until_it_expires(
    kubeconfig, tmp_path, monkeypatch, reload_after, expires, runs
):
    monkeypatch.setattr(credentials, "_RELOAD_AFTER", reload_after)
    monkeypatch.setattr(credentials, "_ROUTINE_WAIT", 60)
    user = plugin(f"echo run >> {tmp_path}/runs", expirationTimestamp=expires)
    source = CredentialSource(kubeconfig(user), None)
    for _ in range(3):
        assert (await source.get()).authorization == "Bearer exec"
    assert (tmp_path / "runs").read_text() == "run\n" * runs


async def test_a_late_401_does_not_drop_the_token_that_replaced_the_refused_one(kubeconfig):
    source = CredentialSource(kubeconfig(plugin("true", token="'$$'")), None)
    first = await source.get()
    source.expire(first)
    second = await source.get()
    assert second.authorization != first.authorization
    source.expire(first)
    assert await source.get() is second


async def test_the_user_sees_what_an_exec_plugin_says_and_never_its_answer(kubeconfig, capfd):
    await CredentialSource(kubeconfig(plugin("echo 'Enter the code 1234' >&2")), None).get()
    assert capfd.readouterr() == ("", "Enter the code 1234\n")


async def test_a_token_in_the_kubeconfig_comes_before_its_plugin(kubeconfig):
    loaded = await CredentialSource(kubeconfig(plugin("false") | {"token": "t"}), None).get()
    assert loaded.authorization == "Bearer t"


@pytest.mark.parametrize(
    ("user", "message"),
    [
        (plugin("false"), "exec plugin sh exited with 1"),
        (plugin("echo hunter2"), "did not print an ExecCredential"),
        (plugin("true", token=None, clientKeyData="hunter2"), "neither a token nor"),
        (changed(apiVersion="client.authentication.k8s.io/v1beta1"), "answered in .*/v1. Set"),
        (changed(command="./missing", installHint="Ask Ana"), "missing cannot be run.*Ask Ana"),
        (changed(interactiveMode="Always"), "Run midplan in a terminal"),
        (changed(env=[{"value": "hunter2"}]), "not a valid kubeconfig"),
        ({}, "neither a token nor"),
        ({"token": "hunter2", "as-groups": ["a"]}, "which need `as`"),
        ({"token": "hunter2", "as": "a\nb"}, "not a valid kubeconfig"),
        ({"token": "hunter2", "as": "a", "as-groups": "b"}, "not a valid kubeconfig"),
    ],
)
async def test_a_user_that_cannot_work_is_an_error_and_never_someone_else(
    kubeconfig, monkeypatch, user, message
):
    monkeypatch.setattr(os, "isatty", lambda descriptor: False)
    with pytest.raises(UsageError, match=message) as caught:
        await CredentialSource(kubeconfig(user), None).get()
    assert "hunter2" not in str(caught.value)


async def test_in_a_list_the_first_value_wins_and_a_path_is_from_its_own_file(
    kubeconfig, tmp_path, monkeypatch
):
    kubeconfig({"token": "last"})
    (mine := tmp_path / "mine").mkdir()
    (mine / "token").write_text("first")
    users = [{"name": "v", "user": {"tokenFile": "token"}}]
    contexts = [{"name": "y", "context": {"cluster": "c", "user": "v"}}]
    content = {"users": users, "contexts": contexts, "current-context": "y"}
    (mine / "config").write_text(json.dumps(content))
    (tmp_path / "empty").touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KUBECONFIG", "missing:empty:mine/config:kubeconfig")
    assert (await CredentialSource(None, None).get()).authorization == "Bearer first"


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
