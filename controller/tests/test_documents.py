import json

import pytest
from pydantic import Field, ValidationError

from midplan.base.documents import FileModel, Seconds, parse, read_text
from midplan.base.errors import UsageError


class Step(FileModel):
    give_up_after: Seconds


class Recipe(FileModel):
    dry_run: bool = False
    first: Step | None = None
    steps: list[Step] = Field(default_factory=list)
    by_name: dict[str, Step] = Field(default_factory=dict)


@pytest.fixture
def load(tmp_path):
    def load(content):
        path = tmp_path / "recipe.yaml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return parse(read_text(path), str(path)).validate(Recipe)

    return load


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        "first:\r\n  giveUpAfter: 1m30s\r\n",
        '{\n\t"first":\t{"giveUpAfter":"90s"}\n}',
        "---\n{FIRST: {GiveUpafter: 1.5m}}  # flow style",
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(load, text, encoding):
    assert load(text.encode(encoding)) == Recipe(first=Step(give_up_after=90))


@pytest.mark.parametrize(
    "text",
    [
        '\t{\t"a"\t:\t[1e3,\t-1E-2, 1.5e3, 1.0, -0, true, null]\t}\t\n\t',
        r'{"\ud83d\ude00": "\ud83d\ude00 \/ \u00e9", "url": "a //b"}',
        '{"a": "one\x85two \u2028 three", "<<": {"b": "2001-01-01"}}',
    ],
)
def test_json_means_what_it_means_to_a_json_parser(text):
    assert json.dumps(parse(text, "input").value) == json.dumps(json.loads(text))


@pytest.mark.parametrize("text", ["a: 1e3", "{a: 1e3}", '"a": 1e3', '---\n{"a": 1e3}'])
def test_yaml_keeps_its_own_numbers(text):
    assert parse(text, "input").value == {"a": "1e3"}


def test_keys_fold_inside_lists_and_maps_and_aliases_work(load):
    recipe = load("Steps: [&s {GIVEUPAFTER: 1s}]\nbyname: {Mine: {<<: *s}}")
    assert recipe.steps == [recipe.by_name["Mine"]] == [Step(give_up_after=1)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("dryRun: true\nfrist: {}", "line 2: frist: unknown key. Did you mean first?"),
        ("steps:\n- giveUpAfter: 1s\n- give_up_after: 1s", "line 3: steps[1].give_up_after: unk"),
        ("first:\n  GiveUpAfter: 30", "line 2: first.giveUpAfter: 30 has no unit. Write it like"),
        ("first: {giveUpAfter: 0s}", "must be at least 1ms"),
        ("first: {giveUpAfter: soon}", "'soon' is not a duration"),
        ("first: {giveUpAfter: true}", "must be a duration"),
        ("\nfirst: {}", "line 2: first.giveUpAfter: is missing"),
        ("dryRun: perhaps", "must be true or false, not 'perhaps'"),
        ("- a", "must be a mapping"),
        ("dryRun: true\ndryRun: false", "line 2, column 1: dryRun is given twice"),
        ("dryRun: true\nDryRun: false", "line 2: DryRun: dryRun is given twice"),
        ('{"dryRun": true,\n\t"dryRun": false}', "line 2, column 2: dryRun is given twice"),
        ('{"dryRun": true // why\n}', "line 1, column 17: JSON has no comments"),
        ('{"steps": [', "line 1, column 12: it ends too soon"),
        ("first:\n\tgiveUpAfter: 1s", "line 2, column 1: YAML does not allow a tab"),
        ("dryRun: !!python/name:os.getcwd", "line 1, column 9"),
        ("dryRun: !!int x", "cannot read this value"),
        ("dryRun: true\n---\ndryRun: true", "line 2, column 1: expected a single document"),
        ('{\n  // why\n  "dryRun": true}', "line 2, column 3: JSON has no comments"),
        ("```yaml\ndryRun: true\n```", "Markdown fence"),
        ("dryRun:\xa0true\nfirst: {}", "line 1, column 8: this is a no-break space"),
        (r'a: "\UFFFFFFFF"', "line 1, column 7: this escape is no Unicode character"),
        ('{"dryRun": yes}', "line 1, column 12: cannot read this value"),
        ("# nothing\n", "it is empty"),
        (b"dryRun: true\n# caf\xe9", "line 2, column 6: not UTF-8"),
        (b"dryRun: true\0", "unprintable character U+0000"),
    ],
)
def test_a_mistake_is_told_with_its_place(load, content, message):
    with pytest.raises(UsageError) as caught:
        load(content)
    assert "recipe.yaml" in str(caught.value)
    assert message in str(caught.value)


BOMB = "a0: &a0 {k: x}\n" + "".join(
    f"a{n + 1}: &a{n + 1} {{<<: [{f'*a{n}, ' * 9}]}}\n" for n in range(12)
)


@pytest.mark.timeout(30)
@pytest.mark.parametrize(
    "text",
    ["[" * 100_000, '{"a":' * 100_000, '{"a":' * 50 + "1" + "}" * 50, "a: &a [*a]", BOMB],
    ids=["deep yaml", "deep json", "deep valid json", "cycle", "alias bomb"],
)
def test_unbounded_work_is_refused(text):
    with pytest.raises(UsageError, match=r"nested|values"):
        parse(text, "input")


def test_unreadable_files_are_usage_errors(tmp_path):
    (tmp_path / "large").write_bytes(b" " * (2**20 + 1))
    for name, message in [("large", "1 MiB"), ("absent", "No such file"), (".", "directory")]:
        with pytest.raises(UsageError, match=message):
            read_text(tmp_path / name)


def test_seconds_are_floats_inside_and_durations_outside():
    step = Step(give_up_after=4 / 3)
    assert step.model_dump(by_alias=True) == {"giveUpAfter": "1.333s"}
    assert Step.model_validate(step.model_dump()) == step
    for bad in (0, -1, float("nan"), float("inf")):
        with pytest.raises(ValidationError):
            Step(give_up_after=bad)
