import os
import subprocess
import sys
from pathlib import Path

import pytest

TABLES = Path(__file__).with_name("tables.py")
PAGE = Path(__file__).parents[3] / "docs/wedges.md"
NO_TOOLCHAIN = 3


@pytest.mark.timeout(1800)
def test_the_go_tables_in_the_docs_are_what_the_example_does():
    result = subprocess.run([sys.executable, TABLES], capture_output=True, text=True)
    if result.returncode == NO_TOOLCHAIN and os.environ.get("CI") != "true":
        pytest.skip(result.stderr)
    assert result.returncode == 0, result.stderr
    section = PAGE.read_text().split("\n## In Go\n")[1].split("\n## ")[0]
    documented = [line for line in section.splitlines() if line.startswith("|")]
    assert list(filter(None, result.stdout.splitlines())) == documented
