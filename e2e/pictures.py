"""Makes the README's pictures from a real matrix or a real sweep. Needs Chromium."""

import argparse
import base64
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from selenium.webdriver.chrome.options import Options
from selenium.webdriver.chrome.service import Service
from selenium.webdriver.chrome.webdriver import WebDriver
from selenium.webdriver.common.by import By

from midplan.base.errors import MidplanError, UsageError
from midplan.testbed.report import load, to_html
from midplan.testbed.report.sweep import is_sweep
from midplan.testbed.verdict.causes import by_cause
from midplan.testbed.verdict.outcome import Outcome

WIDTH = 1000
MARGIN = 10
_QUIET = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-sync --hide-scrollbars "
    "--disable-background-networking --disable-component-update --disable-dev-shm-usage"
)


@contextmanager
def chromium() -> Iterator[WebDriver]:
    """The one on PATH. Left to itself, Selenium would download a browser."""
    binary = shutil.which("chromium") or shutil.which("chromium-browser")
    driver = shutil.which("chromedriver")
    if not binary or not driver:
        raise UsageError("chromium and chromedriver are not both on PATH. Install them")
    options = Options()
    options.binary_location = binary
    for flag in _QUIET.split():
        options.add_argument(flag)
    if os.geteuid() == 0:  # Chromium will not start its sandbox as root
        options.add_argument("--no-sandbox")
    with WebDriver(options, Service(driver)) as browser:
        yield browser


def set_screen(browser: WebDriver, width: int, scheme: str = "light") -> None:
    size = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
    features = [{"name": "prefers-color-scheme", "value": scheme}]
    browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})


def photograph(browser: WebDriver, selector: str) -> bytes:
    box = browser.find_element(By.CSS_SELECTOR, selector).rect
    clip = {side: box[side] - MARGIN for side in ("x", "y")}
    clip |= {side: box[side] + 2 * MARGIN for side in ("width", "height")}
    request = {"clip": clip | {"scale": 1}, "captureBeyondViewport": True}
    return base64.b64decode(browser.execute_cdp_cmd("Page.captureScreenshot", request)["data"])


def chosen_pictures(saved: Path) -> list[tuple[str, list[Outcome], str]]:
    """Returns each picture's name, the runs on its page, and the part of the page to show."""
    outcomes = load(saved)
    if is_sweep(outcomes) and by_cause(outcomes):
        return [("finding", outcomes, ".finding")]
    cells = [(o.history.policy, o.history.fault) for o in outcomes]
    if len(cells) < 2 or ("incident", "kill") not in cells:
        raise UsageError(f"{saved} is not a matrix with incident + kill, or a sweep with a finding")
    incident = outcomes[cells.index(("incident", "kill"))]
    return [("matrix", outcomes, ".matrix"), ("timeline", [incident], ".glance")]


def make_pictures(browser: WebDriver, saved: Path, out: Path) -> None:
    pictures = chosen_pictures(saved)
    out.mkdir(parents=True, exist_ok=True)
    set_screen(browser, WIDTH)
    with TemporaryDirectory() as directory:
        for name, shown, selector in pictures:
            page = Path(directory, f"{name}.html")
            page.write_text(to_html(shown), encoding="utf-8")
            browser.get(page.as_uri())
            (out / f"{name}.png").write_bytes(photograph(browser, selector))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("saved", type=Path, help="the --json file of a matrix or a sweep")
    parser.add_argument("out", type=Path, help="the directory to write to")
    arguments = parser.parse_args()
    try:
        with chromium() as browser:
            make_pictures(browser, arguments.saved, arguments.out)
    except (MidplanError, OSError) as error:
        parser.exit(2, f"{error}\n")


if __name__ == "__main__":
    main()
