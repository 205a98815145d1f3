from pathlib import Path

import pytest

from midplan.cluster.agent.environment import expand
from midplan.cluster.agent.node import AddressPool
from midplan.cluster.agent.sandbox import rewrite_paths


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("/data", "/data/a"),
        ("--in=/data/x:/data", "--in=/data/a/x:/data/a"),
        ("cat '/data/deep/x'", "cat '/b/x'"),
        ("/database /data.txt /srv/data ./data", None),
        ("http://host/data $(BASE)/data ${HOME}/data ~/data", None),
    ],
)
def test_only_a_whole_path_prefix_is_rewritten(text, expected):
    mounts = {"/data": Path("/data/a"), "/data/deep": Path("/b")}
    assert rewrite_paths(text, mounts) == (expected or text)


@pytest.mark.parametrize(
    ("text", "expected"),
    [("$(A)$(A)", "11"), ("$$(A)", "$(A)"), ("$$$(A)", "$1"), ("$(B) $A $(A", "$(B) $A $(A")],
)
def test_variables_expand_by_kubernetes_rule(text, expected):
    assert expand(text, {"A": "1"}) == expected


def test_an_address_is_reused_last():
    pool = AddressPool("127.20.1.1")
    pool.reserve(["127.20.1.3"])
    first = pool.take()
    pool.release(first)
    rest = list(iter(pool.take, ""))
    assert rest[-1] == first
    assert len(set(rest)) == len(rest) == 252
    assert not {"127.20.1.1", "127.20.1.3"} & set(rest)
