import json

import pytest

from midplan.base.errors import UsageError
from midplan.lint.findings import Client, Service
from midplan.lint.go_source import lint_go

WAITS = '{"methodConfig": [{"name": [{}], "waitForReady": true}]}'
SAFE = WAITS.replace("true", "false")
USE = "grpc.WithDefaultServiceConfig"


def lint(*lines, exhaustive=False):
    """The first of `lines` is line 2 of the file."""
    text = "\n".join(["package main", *lines, ""])
    return lint_go(text, "a.go", Service("shop.Cart"), exhaustive=exhaustive, client=Client.GO)


def hazards(report):
    return sorted((f.kind.value, f.line) for f in report.findings if f.hazard)


def template(entry, *values):
    return f'var o = {USE}(fmt.Sprintf(`{{"methodConfig": [{entry}]}}`, {", ".join(values)}))'


@pytest.mark.parametrize(
    ("lines", "line"),
    [
        ([f"var o = {USE}(`{WAITS}`)"], 2),
        ([f"var o = {USE}({json.dumps(WAITS)})"], 2),
        ([f"var o = g.WithDefaultServiceConfig( // why\n/* é */ (`{WAITS}`),\n)"], 3),
        ([f"var o = {USE}(config)", f"const (\nother, config string = ``, `{WAITS}`\n)"], 4),
        ([f"const Exported = `\n{WAITS}`"], 3),
        ([f"var c = Options{{Config: `{WAITS}`}}"], 2),
        ([f"func f() {{\nc := `{WAITS}`\n{USE}(c)\n{USE}(c)\n}}"], 3),
        ([f"const c = `{WAITS}`", f"func f() {{\nif x {{\nc := 1\n}}\n{USE}(c)\n}}"], 2),
        (
            [
                r'const c = "{\"methodConfig\":\t[{\u0022name\x22: [{}],\n" + // a comment',
                "key + `: true` +",
                '"}]}"',
                'const key = `"waitForReady"`',
            ],
            5,
        ),
        ([template('{"name": [{"service": %q}], "waitForReady": %t}', '"a.B"', "true")], 2),
        ([template('{"name": [{}], "%[2]s": %[1]v}', "on", '"waitForReady"'), "var on = true"], 2),
        ([f"const t = `{WAITS.replace('true', '%v')}`", "var c = fmt.Sprintf(t, true)"], 2),
    ],
)
def test_a_config_is_found_once_however_it_is_written(lines, line):
    report = lint(*lines)
    assert len(report.configs) == 1
    assert hazards(report) == [("waits-for-ever", line)]
    assert report.corrected["methodConfig"][0]["waitForReady"] is False


def test_each_of_several_configs_is_linted_at_its_own_lines():
    report = lint(
        f"func f() {{\nconst c = `{SAFE}`\n{USE}(c)\n}}",
        f"func g() {{\nconst c = `{WAITS}`\n{USE}(c)\n}}",
    )
    assert [config.line for config in report.configs] == [3, 7]
    assert hazards(report) == [("waits-for-ever", 7)]
    assert report.corrected is None


def test_a_dropped_entry_does_not_shift_the_line_of_the_next():
    report = lint(
        'const c = `{"methodConfig": [', "{},", '{"name": [{}],', '"waitForReady": true}]}`'
    )
    assert hazards(report) == [("matches-nothing", 3), ("waits-for-ever", 5)]


@pytest.mark.parametrize(
    "line",
    [
        "",
        f"// {USE}(`{WAITS}`)",
        f"/* const c = `{WAITS}` */",
        f"var s, r = \"{USE}(c)\", '`'",
        'const other = `{"name": "x"}`',
    ],
)
def test_what_only_looks_like_a_config_is_not_one(line):
    report = lint(line)
    assert (report.configs, report.findings) == ([], [])


@pytest.mark.parametrize(
    ("literal", "size"),
    [("4_194_304", 4194304), ("0x40_0000", 4194304), ("0o17", 15), ("017", 15), ("0b11", 3)],
)
def test_a_number_is_printed_as_go_prints_it(literal, size):
    report = lint(template('{"name": [{}], "maxRequestMessageBytes": %d}', literal))
    assert not hazards(report)
    assert report.corrected["methodConfig"][0]["maxRequestMessageBytes"] == size


def test_a_config_too_long_to_check_is_said_to_be():
    assert hazards(lint(f"var o = {USE}(`{SAFE}{' ' * 40_000}`)")) == [("unresolved", 2)]


@pytest.mark.parametrize(
    "line",
    [
        f"var o = {USE}(inAnotherFile)",
        f"var o = {USE}(settings.Config)",
        f"var o = {USE}(strings.ToLower(c))",
        f"func f(c string) {{ {USE}(c) }}",
        f"func f() {{ for _, c := range all {{ {USE}(c) }} }}",
        f"func f() {{ c, err := read(); {USE}(c) }}",
        f"func f() {{ c := c; c += more; {USE}(c) }}",
        f"func f() {{ c := c; c, err := read(); {USE}(c) }}",
        f"func f() {{ c := c; flag.StringVar(&c); {USE}(c) }}",
        f"var a, b = b, a; var o = {USE}(a)",
        f"var o = {USE}(fmt.Sprintf(format, c))",
        f"func f() {{ {USE}(c ) ) }}",
        f'var o = {USE}(`{{"` + key + `": []}}`)',
        template("%s", "entries"),
        template('{"name": [{}], "waitForReady": %t}', "wait"),
        template('{"name": [{}], "waitForReady": %t}'),
        template('{"name": [{}], "%s": true}', "key"),
        template('{"name": [{}], "waitForReady": true, "timeout": "%ds"}', "seconds"),
        template('{"name": [{}], "maxRequestMessageBytes": %d}', "1 + 2"),
        f'var o = {USE}(`{{"loadBalancingConfig": [{{"` + name + `": {{}}}}]}}`)',
        "var o = grpc.WithDefaultCallOptions(grpc.WaitForReady(wait))",
    ],
)
def test_what_cannot_be_worked_out_is_the_one_hazard(line):
    assert hazards(lint(f"const c = `{SAFE}`", line)) == [("unresolved", 3)]


def test_the_rest_of_a_template_is_still_linted_but_not_corrected():
    line = template('{"name": [{"service": "%s"}], "waitForReady": true}', "pb.Desc.ServiceName")
    report = lint(line)
    assert hazards(report) == [("waits-for-ever", 2)]
    assert any("<pb.Desc.ServiceName> can wait" in finding.message for finding in report.findings)
    assert (report.corrected, report.accepted_by) == (None, None)
    assert ("unresolved", 2) in hazards(lint(line, exhaustive=True))


def test_grpc_go_s_own_balancer_names_are_known():
    report = lint(f'var o = {USE}(fmt.Sprintf(`{{"loadBalancingPolicy": %q}}`, roundrobin.Name))')
    assert report.corrected == {"loadBalancingPolicy": "round_robin"}


@pytest.mark.parametrize(
    ("config", "line"),
    [('{\n"methodConfig": [1,],\n"a": 1}', 3), ("methodConfig: []", 2), ("", 2), ("[]", 2)],
)
def test_a_string_that_is_no_json_object_is_invalid(config, line):
    assert hazards(lint(f"var o = {USE}(`{config}`)")) == [("invalid", line)]


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        ("grpc.WithDefaultCallOptions(size, grpc.WaitForReady(true))", [("waits-for-ever", 3)]),
        ("grpc.WithDefaultCallOptions(grpc.FailFast(false))", [("waits-for-ever", 3)]),
        ("grpc.WithDefaultCallOptions(grpc.WaitForReady(false))", []),
        ("health.Check(ctx, request, grpc.WaitForReady(true))", []),
    ],
)
def test_wait_for_ready_is_a_hazard_as_a_default_call_option(call, expected):
    assert hazards(lint(f"const c = `{SAFE}`", f"var o = {call}")) == expected


def test_a_default_call_option_is_found_in_a_file_with_no_config():
    report = lint("var o = grpc.WithDefaultCallOptions(grpc.WaitForReady(true))")
    assert hazards(report) == [("waits-for-ever", 2)]


@pytest.mark.timeout(120)
def test_a_string_that_doubles_again_and_again_is_refused():
    doubling = [f"const s{n + 1} = s{n} + s{n}" for n in range(40)]
    with pytest.raises(UsageError, match="too long to follow"):
        lint(f"const s0 = `{' ' * 1000}`", *doubling, f"var o = {USE}(s40)")


@pytest.mark.timeout(120)
def test_a_long_sum_and_deep_brackets_are_followed_without_recursion():
    spaces, brackets = ' + " "' * 5000, "(" * 2000 + "1" + ")" * 2000
    report = lint(f'var other = "x"{spaces}', f"var c = `{WAITS}`{spaces}", f"var d = {brackets}")
    assert hazards(report) == [("waits-for-ever", 3)]
