"""The page, in real Chromium."""

import os
import runpy
from contextlib import ExitStack
from dataclasses import replace
from itertools import cycle, product
from pathlib import Path

import pytest
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.by import By

from midplan.base.errors import UsageError
from midplan.testbed.check.finding import VERDICTS
from midplan.testbed.report import load, to_html, to_json
from midplan.testbed.verdict.judge import judge

HERE = Path(__file__).parent
PICTURES = runpy.run_path(str(HERE.parents[1] / "pictures.py"))
(WEDGED,) = load(HERE / "data/incident-kill-plan.json")
(RECOVERED,) = load(HERE / "data/hardened-kill-apply.json")
HOSTILE = "\"'></pre></title></style><img src=x onerror=alert(1)><script>x</script>{{7*7}}"

# The lowest contrast of any visible text with what is behind it, each stripe included.
WORST_CONTRAST = """
const colours = text => (text.match(/rgb\\(.*?\\)/g) || []).map(c => c.match(/\\d+/g));
const linear = v => (v /= 255) <= 0.04045 ? v / 12.92 : ((v + 0.055) / 1.055) ** 2.4;
const light = ([r, g, b]) => 0.05 + 0.2126 * linear(r) + 0.7152 * linear(g) + 0.0722 * linear(b);
const behind = element => {
  const style = getComputedStyle(element);
  const found = colours(style.backgroundColor + style.backgroundImage);
  return found.length ? found : behind(element.parentElement);
};
return [...document.body.querySelectorAll("*")]
  .filter(e => e.checkVisibility() && [...e.childNodes].some(n => n.data?.trim()))
  .flatMap(e => behind(e).map(back => {
    const ratio = light(colours(getComputedStyle(e).color)[0]) / light(back);
    return [Math.max(ratio, 1 / ratio), e.outerHTML.slice(0, 100)];
  }))
  .sort((a, b) => a[0] - b[0])[0];
"""


def edited(outcome, **changes):
    return replace(outcome, history=outcome.history.model_copy(update=changes))


def full_matrix():
    """48 cells that show every verdict. Only their layout is under test."""
    slow = {"notice_seconds": 7235, "notice_budget": 900}
    faults = ["kill", "controller-kill", *(f"fault-{n}" for n in range(10))]
    cells = product(faults, ["incident", "fail-fast", "keepalive", "hardened"])
    return [
        edited(replace(RECOVERED, verdict=verdict), fault=fault, policy=policy, **slow)
        for (fault, policy), verdict in zip(cells, cycle(VERDICTS))
    ]


def hostile():
    text = HOSTILE + "W" * 300
    keys = {"name", "state", "call", "channel", "gate"}
    changed = {"text": text, "stack": [text], "status": text, "error": text}
    timeline = tuple(
        entry.model_copy(
            update=changed
            | dict.fromkeys(keys & entry.data.keys(), text)
            | ({"stack": text} if entry.kind == "finished" else {})
        )
        for entry in WEDGED.history.timeline
    )
    names = ["target", "policy", "fault", "at", "cluster", "stand_ins", "replay"]
    changes = dict.fromkeys(names, text) | {"timers": {text: 1}, "logs": {text: text}}
    return judge(edited(WEDGED, **changes, not_checked=(text,), timeline=timeline).history)


@pytest.fixture(scope="module")
def browser():
    with ExitStack() as stack:
        try:
            started = stack.enter_context(PICTURES["chromium"]())
        except UsageError as error:
            if os.environ.get("CI") == "true":
                raise
            pytest.skip(str(error))
        yield started


@pytest.fixture
def show(browser, tmp_path):
    def show(outcomes, fragment="", width=1100, scheme="light"):
        page = tmp_path / "report.html"
        page.write_text(to_html(outcomes), encoding="utf-8")
        PICTURES["set_screen"](browser, width, scheme)
        browser.get(page.as_uri() + fragment)

    return show


def find(browser, selector):
    return browser.find_elements(By.CSS_SELECTOR, selector)


def open_runs(browser):
    script = "return [...document.querySelectorAll('.run')].filter(e => e.checkVisibility())"
    return [run.get_attribute("id") for run in browser.execute_script(script)]


def unfold(browser):
    browser.execute_script("document.querySelectorAll('details').forEach(e => e.open = true)")


def overflow(browser, selector="html"):
    script = "const e = document.querySelector(arguments[0]); return e.scrollWidth - e.clientWidth"
    return browser.execute_script(script, selector)


def test_the_keyboard_opens_a_cell_and_comes_back(browser, show):
    def press(*keys):
        ActionChains(browser).send_keys(*keys).perform()
        return browser.switch_to.active_element

    show([edited(WEDGED, expected=("wedged",)), edited(RECOVERED, at="plan")])
    assert open_runs(browser) == []
    cell = press(Keys.TAB, Keys.TAB, Keys.TAB)
    assert cell.accessible_name.startswith("hardened + kill at plan: recovered detect 0.14s")
    assert cell.value_of_css_property("outline-style") == "solid"
    assert press(Keys.ENTER).get_attribute("id") == "run-1"
    assert open_runs(browser) == ["run-1"]
    assert press(Keys.TAB, Keys.ENTER) == cell
    assert open_runs(browser) == []


def test_one_run_is_open_at_once_and_has_every_part(browser, show):
    show([edited(WEDGED, not_checked=("the lock",), logs={"controller": "dialling"})])
    unfold(browser)
    text, run = find(browser, "main")[0].text, WEDGED.history
    parts = [*WEDGED.why, run.stand_ins, run.replay, *run.timers, "the lock", "dialling"]
    assert [part for part in [*parts, "in Runner.plan"] if part not in text] == []
    assert len(find(browser, "details tbody tr")) == len(run.timeline)


@pytest.mark.parametrize("width", [360, 1100])
def test_a_wedge_shows_as_a_call_that_runs_past_the_bound(browser, show, width):
    show([WEDGED], width=width)
    fault, bound = (rule.rect["x"] for rule in find(browser, ".rule"))
    bars = {bar.text: bar for bar in find(browser, ".bar.open")}
    call, channel = bars["Plan, still pending"], bars["TRANSIENT_FAILURE"]
    assert call.rect["x"] - 2 < fault < channel.rect["x"] < bound
    for bar in (call, channel):
        assert bar.rect["x"] + bar.rect["width"] > bound
        assert find(bar, "b")[0].rect["y"] < bar.rect["y"] + 10, "the label is out of sight"
    assert "gradient" in channel.value_of_css_property("background-image")
    assert "18s and climbing" in find(browser, ".chart")[0].text


def test_hostile_text_stays_text_and_inside_the_page(browser, show):
    show([hostile(), WEDGED], "#run-0", width=360)
    unfold(browser)
    assert find(browser, "img, script, [onerror]") == []
    assert find(browser, "#run-0 .replay")[0].text.startswith(HOSTILE)
    assert find(browser, ".bar.open")[0].get_attribute("title").startswith(HOSTILE)
    assert overflow(browser) == 0


@pytest.mark.parametrize(("width", "scheme"), [(360, "light"), (720, "dark"), (1100, "light")])
def test_a_full_matrix_fits_and_has_contrast(browser, show, width, scheme):
    show(full_matrix(), "#run-2", width, scheme)
    unfold(browser)
    assert overflow(browser) == overflow(browser, ".matrix") == 0
    ratio, where = browser.execute_script(WORST_CONTRAST)
    assert ratio >= 4.5, where
    paper = find(browser, "body")[0].value_of_css_property("background-color")
    assert (paper == "rgba(255, 255, 255, 1)") == (scheme == "light")


def test_a_full_matrix_is_small_and_needs_no_script_or_network(browser, show):
    show(full_matrix())
    assert len(find(browser, ".matrix a")) == 48
    assert len(browser.page_source) < 1 << 20
    assert find(browser, "script, [src], [href]:not([href^='#'], [href^='data:'])") == []
    assert browser.execute_script("return performance.getEntriesByType('resource')") == []


def test_the_pictures_are_made_from_a_matrix_with_the_incident(browser, tmp_path):
    matrix = tmp_path / "matrix.json"
    matrix.write_text(to_json([RECOVERED, RECOVERED]))
    with pytest.raises(UsageError, match=r"incident \+ kill"):
        PICTURES["make_pictures"](browser, matrix, tmp_path)
    matrix.write_text(to_json([WEDGED, RECOVERED]))
    PICTURES["make_pictures"](browser, matrix, tmp_path)
    for name in ("matrix.png", "timeline.png"):
        assert (tmp_path / name).read_bytes().startswith(b"\x89PNG")
