import re

import pytest

from midplan.testbed.scenarios import blocked_shutdown, lost_requeue

pytestmark = [pytest.mark.asyncio(loop_scope="session"), pytest.mark.core]


async def test_lost_requeue_stalls_on_a_merged_timer_and_an_event_cures_it(midplan_stage):
    """helm-controller#1393"""
    results = await lost_requeue.play(midplan_stage)
    assert [result.observed for result in results] == ["stalls"] + ["converges"] * 3, results
    assert all(result.as_described for result in results)
    stalled, lucky, cured, _ = ("\n".join(result.evidence) for result in results)
    merged = r'queue.merge +"requeue after \S+" is absorbed by "ConfigMap \S+ changed"'
    assert re.search(merged, stalled)
    assert "wanted v2, installed v1" in stalled
    assert not re.search(merged, lucky)
    assert re.search(r"(?s)reconcile.failed.*queue.get +requeue after", lucky)
    assert re.search(r"(?s)reconcile.failed.*queue.get +ConfigMap", cured)


async def test_blocked_shutdown_names_what_overran_and_sigterm_stops_the_reference(midplan_stage):
    """controller-runtime#3337"""
    results = await blocked_shutdown.play(midplan_stage)
    assert [result.observed for result in results] == ["overruns"] * 2 + ["stops"] * 2, results
    assert all(result.as_described for result in results)
    deaf, stubborn, *cured = ("\n".join(result.evidence) for result in results)
    assert re.search(r"(?s)group workers.*task stopper-0, key none.*in Queue.get", deaf)
    assert re.search(r"(?s)group workers.*task stopper-0, key \S+/work.*refuse_to_stop", stubborn)
    assert not any("error" in evidence for evidence in cured)
