import os
import pwd
from pathlib import Path

import pytest

from midplan.runner.environment import identity, tofu_environment


@pytest.mark.parametrize(
    ("inherited", "expected"),
    [
        ({}, {}),
        ({"KUBERNETES_SERVICE_HOST": "host"}, {"KUBE_IN_CLUSTER_CONFIG": "true"}),
        ({"KUBERNETES_SERVICE_HOST": "host", "KUBECONFIG": "file"}, {"KUBE_CONFIG_PATH": "file"}),
    ],
)
def test_the_kubernetes_back_end_is_told_where_its_cluster_is(tmp_path, inherited, expected):
    env = tofu_environment(inherited, tmp_path)
    assert {name: value for name, value in env.items() if name.startswith("KUBE_")} == expected


@pytest.mark.parametrize(
    ("inherited", "expected"),
    [
        ({}, None),
        ({"HTTPS_PROXY": "proxy"}, "api,kubernetes.default.svc"),
        ({"https_proxy": "proxy", "no_proxy": ".corp"}, ".corp,api,kubernetes.default.svc"),
        ({"HTTPS_PROXY": "proxy", "NO_PROXY": "*", "no_proxy": "*"}, "*"),
    ],
)
def test_the_pods_own_api_server_is_never_proxied(tmp_path, inherited, expected):
    env = tofu_environment({"KUBERNETES_SERVICE_HOST": "api", **inherited}, tmp_path)
    assert (env.get("NO_PROXY"), env.get("no_proxy")) == (expected, expected)


def test_only_unusable_folders_are_replaced(tmp_path):
    assert tofu_environment({"HOME": str(tmp_path)}, tmp_path)["HOME"] == str(tmp_path)
    assert tofu_environment({"HOME": "/nowhere"}, tmp_path)["HOME"] == str(tmp_path / "home")


def test_tmpdir_leaves_room_for_a_providers_socket(tmp_path):
    deep = tmp_path / ("x" * 100)
    deep.mkdir()
    tmpdir = tofu_environment({}, deep)["TMPDIR"]
    assert len(tmpdir) < 80
    assert Path(tmpdir).samefile(deep / "tmp")


def test_a_uid_with_no_passwd_entry_has_no_name(tmp_path, monkeypatch):
    unlisted = max(entry.pw_uid for entry in pwd.getpwall()) + 1
    monkeypatch.setattr(os, "getuid", lambda: unlisted)
    assert identity().lock_owner == f"@{os.uname().nodename}"
    assert tofu_environment({"USER": "someone"}, tmp_path)["USER"] == ""
