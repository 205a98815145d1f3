"""Output that is too slow to get from a real tofu, or that only another version of it prints."""

import json

import pytest

from midplan.runner import readable_plan
from midplan.runner.command_output import CommandOutput
from midplan.runner.plan import summarize
from midplan.runner.process import STDERR, STDOUT
from midplan.runner.redaction import Redactor

FORGOT = "Destroy was successful but left behind forgotten instances"


def change(address: str, *actions: str, mode: str = "managed") -> dict:
    values = {"actions": list(actions), "after": {"name": "x" * 100}}
    return {"address": address, "mode": mode, "change": values}


def plan_of(*changes: dict) -> dict:
    return {"format_version": "1.2", "terraform_version": "1", "resource_changes": list(changes)}


def failed_with(*errors: tuple[str, str]) -> CommandOutput:
    output = CommandOutput("apply", Redactor(), capture=False)
    for summary, detail in errors:
        diagnostic = {"severity": "error", "summary": summary, "detail": detail}
        event = {"@message": summary, "type": "diagnostic", "diagnostic": diagnostic}
        output.feed(STDOUT, json.dumps(event).encode() + b"\n")
    output.finish(1)
    return output


@pytest.mark.parametrize(
    ("resource", "summary", "has_changes"),
    [
        (change("a", "forget", "create"), "1 to add, 0 to change, 0 to destroy, 1 to forget", True),
        (change("a", "read", mode="data"), "0 to add, 0 to change, 0 to destroy, 1 to read", True),
        (change("a", "open", mode="ephemeral"), "0 to add, 0 to change, 0 to destroy", False),
        (change("a", "not-yet-invented"), "0 to add, 0 to change, 0 to destroy", True),
    ],
)
def test_rarer_actions_are_summarized(resource, summary, has_changes):
    changes = summarize(plan_of(resource))
    assert (changes.planned, changes.any) == (summary, has_changes)


@pytest.mark.parametrize(("count", "listed"), [(5000, 5000), (8000, 8000), (20_000, 0)])
def test_the_list_of_changes_is_whole_or_absent(count, listed):
    plan = plan_of(*(change(f"module.{'m' * 50}.a.b[{i}]", "create") for i in range(count)))
    text = readable_plan.as_text("x" * 600_000, plan, Redactor()).text
    as_json = readable_plan.as_json(plan, Redactor(), set()).text
    for shown in text, as_json:
        assert shown.count(".a.b[") == listed
        assert ("too many changes" in shown) == (listed == 0)
        assert len(shown) <= 960 * 1024


def test_each_long_error_keeps_its_cause():
    output = failed_with(*((f"Subject {i}", f"{'x' * 9000} cause {i}") for i in range(3)))
    message = output.failure().failure.message
    assert all(f"Subject {i}" in message and f"cause {i}" in message for i in range(3))


def test_long_plain_output_keeps_its_first_and_last_lines():
    output = CommandOutput("apply", Redactor(), capture=False)
    output.feed(STDERR, b"panic: first\n" + b"frame\n" * 200 + b"last\n")
    output.finish(2)
    lines = output.diagnostics().splitlines()
    assert (lines[0], lines.count("[cut]"), lines[-1]) == ("panic: first", 1, "last")


def test_a_destroy_that_only_forgot_instances_has_succeeded():
    assert failed_with((FORGOT, "")).succeeded
    assert not failed_with((FORGOT, ""), ("Failed to save state", "")).succeeded


async def test_warnings_around_a_json_document_are_skipped(start, tofu_folder, tmp_path):
    warning = "echo; echo 'Warning: 1: variable \"a\" {}'"
    script = f'#!/bin/sh\n{warning}\n{tofu_folder}/tofu "$@"\nstatus=$?\n{warning}\nexit $status\n'
    (tmp_path / "tofu").write_text(script)
    (tmp_path / "tofu").chmod(0o755)
    runner = await start(PATH=str(tmp_path))
    await runner.prepare('output "a" { value = 1 }')
    assert (await runner.plan()).has_changes
    assert (await runner.apply(want_outputs=True)).outputs[0].json_value == "1"


@pytest.mark.parametrize(("version", "expected"), [("1.10.6", False), ("1.12.6", True)])
async def test_apply_gets_variables_only_if_tofu_accepts_them(start, tmp_path, version, expected):
    event = json.dumps({"@message": "OpenTofu", "type": "version", "tofu": version})
    script = f"echo '{event}'\necho \"$@\" >{tmp_path}/$1\n: >../private/saved.tfplan\n"
    (tmp_path / "tofu").write_text(f"#!/bin/sh\n{script}")
    (tmp_path / "tofu").chmod(0o755)
    runner = await start(PATH=str(tmp_path))
    await runner.prepare("")
    await runner.plan()
    await runner.apply()
    assert ("-var-file" in (tmp_path / "apply").read_text()) == expected
