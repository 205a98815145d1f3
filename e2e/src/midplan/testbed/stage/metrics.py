"""Reading a controller's /metrics."""

from collections import defaultdict
from collections.abc import Callable
from operator import add

from prometheus_client.parser import text_string_to_metric_families


def parse_metrics(
    text: str, controller: str | None = None, combine: Callable[[float, float], float] = add
) -> dict[str, float]:
    """Each metric, combined over its labels. With `controller`, other controllers' are left out."""
    # Histograms are most of the text, and parsing is most of the testbed's own CPU time.
    lines = (line for line in text.splitlines() if "_bucket{" not in line and line[:1] != "#")
    totals: dict[str, float] = defaultdict(float)
    for family in text_string_to_metric_families("\n".join(lines)):
        for sample in family.samples:
            if controller is None or sample.labels.get("controller", controller) == controller:
                totals[sample.name] = combine(totals[sample.name], sample.value)
    return dict(totals)
