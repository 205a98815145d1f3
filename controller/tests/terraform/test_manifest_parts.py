from dataclasses import replace

import pytest

from midplan.controller import policies
from midplan.controller.terraform.prerequisites.backend import backend_hcl
from midplan.controller.terraform.prerequisites.dependencies import find_cycle
from midplan.controller.terraform.run.pod_template import RunnerOptions, runner_pod

OPTIONS = RunnerOptions("image", policies.resolve("hardened"), 60)


def test_a_template_cannot_allow_chaos_or_take_the_runner_label(terraform):
    template = {
        "metadata": {"labels": {"midplan.dev/terraform": "other"}},
        "spec": {"env": [{"name": "MIDPLAN_ALLOW_CHAOS", "value": "true"}]},
    }
    pod = runner_pod(terraform(runnerPodTemplate=template), "abcd1234", OPTIONS)
    allowed = [v["value"] for v in pod["spec"]["containers"][0]["env"] if "CHAOS" in v["name"]]
    assert allowed == ["false"]
    assert pod["metadata"]["labels"] == {"midplan.dev/terraform": "app"}


def test_the_longest_name_gives_a_valid_pod_name(terraform):
    pod = runner_pod(terraform("a" * 43 + "." + "b" * 19), "abcd1234", OPTIONS)
    assert pod["metadata"]["name"] == "a" * 43 + "-runner-abcd1234"


def test_a_label_stays_text_in_hcl(terraform):
    hcl = backend_hcl(terraform(backendConfig={"labels": {"k": '"${file("x")}%{if}\n'}}))
    assert r'labels = {"k" = "\"$${file(\"x\")}%%{if}\n"}' in hcl


@pytest.mark.parametrize(
    ("links", "cycle"),
    [
        ({"a": "a"}, "aa"),
        ({"a": "b", "b": "c", "c": "a"}, "abca"),
        ({"a": "bc", "b": "d", "c": "d", "d": ""}, ""),
        ({"a": "b", "b": "c", "c": "b"}, ""),
        ({"a": "z"}, ""),
    ],
)
def test_a_cycle_is_named_only_by_its_members(terraform, links, cycle):
    objects = {a: terraform(a, dependsOn=[{"name": b} for b in bs]) for a, bs in links.items()}
    assert "".join(find_cycle(objects["a"], lambda key: objects.get(key.name))) == cycle


def test_a_runner_inherits_the_controllers_proxy_unless_its_template_has_one(terraform):
    options = replace(OPTIONS, proxy_variables={"HTTPS_PROXY": "ours", "no_proxy": "ours"})
    template = {"spec": {"env": [{"name": "NO_PROXY", "value": "theirs"}]}}
    pod = runner_pod(terraform(runnerPodTemplate=template), "abcd1234", options)
    from_secret = {"secretKeyRef": {"name": pod["metadata"]["name"], "key": "HTTPS_PROXY"}}
    assert pod["spec"]["containers"][0]["env"][2:] == [
        {"name": "HTTPS_PROXY", "valueFrom": from_secret},
        {"name": "NO_PROXY", "value": "theirs"},
    ]
