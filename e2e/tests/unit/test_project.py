"""The layout, the public API and the docs that are checked against the code."""

import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

from midplan.base.variables import KNOWN
from midplan.chaos.faults import FAULTS, WRITE_FAULTS
from midplan.controller.settings import ControllerSettings
from midplan.testbed.settings import TestbedSettings
from midplan.testbed.soak.faults import schedule

ROOT = Path(__file__).parents[3]
PORTIONS = [ROOT / top / "midplan" for top in ("proto", "controller/src", "runner/src", "e2e/src")]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_midplan_is_a_namespace_package_of_typed_parts():
    for portion in PORTIONS:
        assert not (portion / "__init__.py").exists()
        packages = [init.parent for init in portion.glob("*/__init__.py")]
        assert packages
        assert [p.name for p in packages if not (p / "py.typed").exists()] == []


def test_the_known_variables_are_those_of_the_settings():
    fields = [*ControllerSettings.model_fields, *TestbedSettings.model_fields]
    assert sorted(name.upper() for name in fields) == list(KNOWN)


def test_the_docs_list_every_variable_and_fault():
    table = subprocess.check_output([sys.executable, ROOT / "e2e/variables_table.py"], text=True)
    page = (ROOT / "docs/toggles.md").read_text()
    assert table in page, "paste in the output of e2e/variables_table.py"
    assert [name for name in FAULTS if f"`{name}`" not in page] == []
    page = (ROOT / "docs/sweep.md").read_text()
    assert [name for name in WRITE_FAULTS if f"`{name}`" not in page] == []


def test_the_public_api_is_what_the_docs_list():
    rows = re.findall(r"^\| `(midplan\.\w+)` \| (.+) \|$", (ROOT / "docs/api.md").read_text(), re.M)
    assert [module for module, _ in rows] == [
        "midplan.link",
        "midplan.runtime",
        "midplan.kube",
        "midplan.testbed",
    ]
    for name, listed in rows:
        module = importlib.import_module(name)
        assert re.findall(r"`(\w+)`", listed) == module.__all__
        assert all(hasattr(module, public) for public in module.__all__)


def anchors(page: Path) -> set[str]:
    """Names a page's headings as GitHub does. A comment in a block of code is not one."""
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)
    headings = re.findall(r"^#+ (.+)", prose, re.M)
    return {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_code_links_to_the_name_in_their_text(page):
    for text, target in re.findall(r"\[([^\]]*)\]\((?!http)([^)]+)\)", page.read_text()):
        path, _, anchor = target.partition("#")
        assert (page.parent / path).exists(), target
        assert not re.fullmatch(r"L\d+.*", anchor), f"{target}: link to a file and a name instead"
        if anchor:
            assert anchor in anchors(page.parent / path if path else page), target
        if path.endswith(".py") and (name := re.fullmatch(r"`(\w+)`", text)):
            defines = rf"^\s*(async def|def|class) {name[1]}\b"
            assert re.search(defines, (page.parent / path).read_text(), re.M), (text, target)


def test_each_alert_leads_to_a_section_of_the_runbook():
    links = re.findall(r"runbook: (\S+)#(\S+)", (ROOT / "deploy/alerts.yaml").read_text())
    assert links
    assert [anchor for path, anchor in links if anchor not in anchors(ROOT / path)] == []


def test_the_small_operator_is_under_80_lines():
    assert len((ROOT / "examples/small_operator.py").read_text().splitlines()) < 80


def test_a_seed_replays_its_schedule():
    assert schedule(1, 300) == schedule(1, 300) != schedule(2, 300)
    assert max(step.at for step in schedule(1, 300) if step.fault == "controller-kill") < 100
