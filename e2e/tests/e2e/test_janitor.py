import pytest

from midplan.controller.janitor import rules
from midplan.testbed.scenarios import stale_pods

pytestmark = [pytest.mark.asyncio(loop_scope="session"), pytest.mark.spare_node]


@pytest.mark.core
async def test_stale_pods_linger_until_the_janitor_removes_those_that_it_safely_can(midplan_stage):
    results = await stale_pods.play(midplan_stage)

    assert [result.observed for result in results] == [result.expected for result in results]
    lingering, deleted, _, claim = ("\n".join(result.evidence) for result in results)
    assert "web: JanitorDryRun: would delete" in lingering
    assert "batch: StalePodDeleted: StaleControllerPodOnReadyNode:" in deleted
    assert "cache: StalePodForceDeleted" in claim
    assert "db: ForceDeleteRefused" in claim
    # The stopped process could have resumed beside its replacement.
    assert "db's process is stopped" in claim
    # Four deletes in all, so the healthy replacements were not touched.
    for action, count in {"delete": 4, "force-delete": 1, "refuse-force-delete": 1}.items():
        assert f"midplan_janitor_actions_total{{action={action}}} {count}" in results[-1].evidence


async def test_the_scenario_fails_a_janitor_that_ignores_nodes_and_claims(
    midplan_stage, monkeypatch
):
    monkeypatch.setattr(rules, "available", lambda node: True)
    monkeypatch.setattr(rules, "mounts_claim", lambda pod: False)

    results = await stale_pods.play(midplan_stage)

    assert [result.as_described for result in results] == [True, True, False, False]
    assert results[-1].observed == "cache gone, db gone"
