import socket
from pathlib import Path

import pytest
import yaml

from midplan.controller.manifests import LABELS, SYSTEM_NAMESPACE
from midplan.controller.terraform.prerequisites.sources import Artifact
from midplan.controller.terraform.resource.transitions import Failed

POLICY = "deploy/flux-network-policy.yaml"


async def test_an_unreachable_source_controller_names_the_network_policy_that_admits_us():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        artifact = Artifact(f"http://127.0.0.1:{closed.getsockname()[1]}/?signed", "r", "d", 1)
        with pytest.raises(Failed) as raised:
            async with artifact.open():
                pass
    policy = yaml.safe_load((Path(__file__).parents[3] / POLICY).read_text())
    assert f"{policy['metadata']['name']} ({POLICY})" in raised.value.message
    assert "signed" not in raised.value.message
    (admitted,) = policy["spec"]["ingress"][0]["from"]
    assert admitted["podSelector"]["matchLabels"] == LABELS
    assert list(admitted["namespaceSelector"]["matchLabels"].values()) == [SYSTEM_NAMESPACE]
