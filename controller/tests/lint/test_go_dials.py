"""What lint says of dials and calls in Go, and what it admits that it cannot see."""

import pytest

from midplan.lint.findings import Client, Service
from midplan.lint.go_source import lint_go

IMPORTS = 'import ("context"; "google.golang.org/grpc"; "google.golang.org/grpc/metadata")'
PINGS = "grpc.WithKeepaliveParams(pings)"
TLS = "grpc.WithTransportCredentials(tls)"
WAIT = "grpc.WaitForReady(true)"
DIAL = "grpc.NewClient(address, options...)"


def lint(body, imports=IMPORTS):
    """`body` starts at line 4, in a function whose caller gives it `given` and `extra`."""
    head = "func f(given context.Context, extra ...grpc.DialOption) {"
    text = f"package main\n{imports}\n{head}\n{body}\n}}\n"
    return lint_go(text, "a.go", Service("shop.Cart"), exhaustive=False, client=Client.GO)


def codes(body, imports=IMPORTS):
    return [finding.kind.value for finding in lint(body, imports).findings]


@pytest.mark.parametrize(
    "body",
    [
        "grpc.NewClient(address)",
        f"grpc.Dial(address, {TLS})",
        f"grpc.DialContext(given, address, {TLS})",
        f"// {PINGS}\ntls := {TLS}; grpc.NewClient(address, tls)",
        f"var options []grpc.DialOption; if a {{ options = append(options, {TLS}) }}; {DIAL}",
        f"options := make([]grpc.DialOption, 0, 2); options = append(options, {TLS}); {DIAL}",
    ],
)
def test_a_dial_whose_options_are_all_seen_to_lack_keepalive_is_a_hazard(body):
    report = lint(body)
    line = 4 + body.count("\n")
    assert [(f.kind.value, f.line) for f in report.findings] == [("no-keepalive", line)]
    assert (report.dials, report.hazards) == ([line], 1)


@pytest.mark.parametrize(
    ("body", "code"),
    [
        (f"grpc.NewClient(address, {TLS}, {PINGS})", "note"),
        (f"options := []grpc.DialOption{{{PINGS}}}; {DIAL}", "note"),
        (f"var options []grpc.DialOption; options = append(options, {PINGS}); {DIAL}", "note"),
        (f"extra = append(extra, {PINGS}); grpc.NewClient(address, extra...)", "unseen"),
    ],
)
def test_keepalive_is_found_in_a_list(body, code):
    (finding,) = lint(body).findings
    assert finding.kind.value == code
    assert "This dial sets keepalive, at line 4" in finding.message


@pytest.mark.parametrize(
    "body",
    [
        "grpc.NewClient(address, extra...)",
        "grpc.NewClient(address, guards())",
        "grpc.NewClient(address, grpc.DialOption(guard))",
        "grpc.NewClient(address, settings.Options...)",
        DIAL,
        f"options, err := load(); {DIAL}",
        f"options := []grpc.DialOption{{{TLS}}}; addGuards(&options); {DIAL}",
        f"options := []grpc.DialOption{{{TLS}}}; options[0] = guard; {DIAL}",
        f"options := make([]grpc.DialOption, 9); copy(options, extra); {DIAL}",
        f"var options []grpc.DialOption; if a {{ options = append(options, {PINGS}) }}; {DIAL}",
        f"var options []grpc.DialOption; {DIAL}; options = append(options, {PINGS})",
        f"options := []grpc.DialOption{{{PINGS}}}; options = nil; {DIAL}",
        f"{DIAL} }}\nvar options = []grpc.DialOption{{{TLS}}}\nfunc g() {{",
        f"library.Connect(given, {TLS}, {PINGS})",
        "dial := grpc.NewClient; dial(address)",
    ],
)
def test_lint_claims_nothing_of_options_that_it_cannot_follow(body):
    (finding,) = lint(body).findings
    assert finding.kind.value == "unseen"
    assert "cannot see" in finding.message
    assert "This dial sets" not in finding.message


def test_each_dial_has_only_its_own_options():
    assert codes(f"grpc.NewClient(a, {PINGS})\ngrpc.NewClient(b)") == ["note", "no-keepalive"]


@pytest.mark.parametrize(
    ("imports", "call", "is_dial"),
    [
        ('import rpc "google.golang.org/grpc"', "rpc.NewClient(a)", True),
        ('import . "google.golang.org/grpc"', "NewClient(a)", True),
        ("", "grpc.NewClient(a)", True),
        ('import "example.com/own/grpc"', "grpc.NewClient(a)", False),
        (IMPORTS, "redis.NewClient(a); net.Dial(a, b); suite.FailFast(false)", False),
        (IMPORTS, "grpc := factory(); grpc.NewClient(a)", False),
    ],
)
def test_a_dial_is_known_by_its_package(imports, call, is_dial):
    assert codes(call, imports) == (["no-keepalive"] if is_dial else [])


@pytest.mark.parametrize(
    ("name", "hazards"), [('"name": [{}], ', 0), ('"name": [{"service": "a.B"}], ', 1), ("", 2)]
)
def test_a_timeout_for_every_call_makes_the_lack_of_keepalive_a_note(name, hazards):
    config = f'`{{"methodConfig": [{{{name}"timeout": "3s"}}]}}`'
    assert lint(f"grpc.NewClient(a, grpc.WithDefaultServiceConfig({config}))").hazards == hazards


@pytest.mark.parametrize(
    ("before", "params", "expected"),
    [
        ("", "grpc.ConnectParams{MinConnectTimeout: limit}", ["no-backoff"]),
        ("", "grpc.ConnectParams{ /* Backoff: b */ }", ["no-backoff"]),
        ("p := grpc.ConnectParams{MinConnectTimeout: limit}", "p", ["no-backoff"]),
        ("", "grpc.ConnectParams{MinConnectTimeout: limit, Backoff: b}", []),
        ("", "grpc.ConnectParams{b, limit}", []),
        ("p := grpc.ConnectParams{}; p.Backoff.MaxDelay = d", "p", ["unseen"]),
        ("", "settings.Params", ["unseen"]),
    ],
)
def test_connect_params_need_a_backoff(before, params, expected):
    body = f"{before}\ngrpc.NewClient(a, {PINGS}, grpc.WithConnectParams({params}))"
    assert codes(body) == ["note", *expected]


@pytest.mark.parametrize(
    ("before", "code"),
    [
        ("ctx := context.Background()", "waits-for-ever"),
        ("ctx, cancel := context.WithCancel(context.TODO())", "waits-for-ever"),
        ("ctx := context.WithoutCancel(given)", "waits-for-ever"),
        ("ctx := metadata.NewOutgoingContext(context.TODO(), md)", "waits-for-ever"),
        ("ctx := context.TODO(); if a { ctx, _ := context.WithTimeout(ctx, d) }", "waits-for-ever"),
        ("ctx, cancel := context.WithTimeout(given, d)", "note"),
        ("ctx := context.TODO(); ctx, cancel := context.WithDeadline(ctx, t)", "note"),
        ("given, _ = context.WithTimeout(given, d); ctx := context.WithValue(given, k, v)", "note"),
        ("ctx := given", "unseen"),
        ("ctx, cancel := context.WithCancel(given)", "unseen"),
        ("ctx := bound(context.Background())", "unseen"),
        ("ctx := context.TODO(); if a { ctx, _ = context.WithTimeout(ctx, d) }", "unseen"),
        ("ctx := context.TODO(); bound(&ctx)", "unseen"),
        ("", "unseen"),
    ],
)
def test_a_waiting_call_is_judged_by_its_context(before, code):
    (finding,) = lint(f"{before}\nc.Up(ctx, request, {WAIT})").findings
    assert (finding.kind.value, finding.line) == (code, 5)


def test_a_deadline_that_is_set_after_the_call_does_not_count():
    later = "ctx, cancel := context.WithTimeout(ctx, d)"
    assert codes(f"ctx := context.TODO(); c.Up(ctx, r, {WAIT}); {later}") == ["waits-for-ever"]
    closure = f"up := func() {{ c.Up(ctx, r, {WAIT}) }}"
    assert codes(f"ctx := context.TODO(); {closure}; {later}") == ["unseen"]


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (f"options := []grpc.CallOption{{{WAIT}}}", ["unseen"]),
        (f"options = append(options, {WAIT})", ["unseen"]),
        ("c.Up(context.TODO(), request, grpc.WaitForReady(wait))", ["unseen"]),
        ("c.Up(context.TODO(), request, grpc.WaitForReady(false))", []),
        (
            f"all := []grpc.CallOption{{{WAIT}}}\n"
            f"grpc.NewClient(a, {PINGS}, grpc.WithDefaultCallOptions(all...))",
            ["waits-for-ever", "note"],
        ),
    ],
)
def test_a_waiting_option_that_is_not_plainly_on_one_call(body, expected):
    assert codes(body) == expected


@pytest.mark.parametrize(
    ("start", "expected"),
    [
        ("Dial(a", ["waits-for-ever"]),
        ("DialContext(context.Background(), a", ["waits-for-ever"]),
        ("DialContext(given, a", ["unseen"]),
        ("DialContext(bounded, a", []),
        ("Dial(a, grpc.WithTimeout(d)", []),
        ("NewClient(a", []),
    ],
)
def test_a_dial_that_blocks_needs_a_deadline(start, expected):
    body = f"bounded, _ := context.WithTimeout(given, d)\ngrpc.{start}, {PINGS}, grpc.WithBlock())"
    assert codes(body) == ["note", *expected]


def test_a_syntax_error_near_a_dial_is_admitted():
    report = lint(f"options := []grpc.DialOption{{}}\noptions ?= guards\n{DIAL}")
    assert "no-keepalive" not in {finding.kind.value for finding in report.findings}
    assert any("cannot parse" in finding.message for finding in report.findings)


@pytest.mark.timeout(120)
def test_lists_that_double_again_and_again_are_each_read_once():
    doubling = "\n".join(f"o{n + 1} := append(o{n}, o{n}...)" for n in range(300))
    body = (
        f"o0 := []grpc.DialOption{{{TLS}}}\n{doubling}\ngrpc.Dial(a, o25...); grpc.Dial(a, o300...)"
    )
    assert codes(body) == ["no-keepalive", "unseen"]
