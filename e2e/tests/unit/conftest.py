"""Scripts that stand in for `docker` and `kind`, and runs that need no cluster."""

import pytest
from made_up_runs import midplan, script, stage  # noqa: F401

from midplan.cluster.kind import locks
from midplan.cluster.tools import Tools


class Programs:
    """All that is on PATH. Each logs its call, and answers by the pattern that the call matches."""

    def __init__(self, folder):
        self.folder, self.log = folder, folder / "calls"
        self.log.touch()
        self.tools = Tools(folder / "kubeconfig")

    def add(self, name, answers=None):
        cases = "".join(f'*"{words}"*) {answer};;\n' for words, answer in (answers or {}).items())
        path = self.folder / name
        path.write_text(
            f'#!/bin/sh\necho "$KUBECONFIG|{name} $*" >>"{self.log}"\ncase "$*" in\n{cases}esac\n'
        )
        path.chmod(0o755)

    def calls(self, words):
        return [line for line in self.log.read_text().splitlines() if words in line]


@pytest.fixture
def programs(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(locks, "FOLDER", tmp_path)
    return Programs(tmp_path)
