import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from midplan.proto.v1.runner_pb2 import InitRequest, Variable
from midplan.runner import exact_json
from midplan.runner.redaction import Redactor, redactor_for, secrets_in_config, secrets_in_value


@pytest.mark.parametrize(
    ("secrets", "text", "expected"),
    [
        ([], "a hunter2 b", "a hunter2 b"),
        (["", " \n"], "a b", "a b"),
        (["hunter2"], "a hunter2 b hunter2", "a # b #"),
        (["abcd", "cdef"], "-abcdef-", "-#-"),
        (["abab"], "-ababab-", "-#-"),
        (["123"], r"pin 123, x\n123 and 41234", r"pin #, x\n# and 41234"),
        (["a"], 'x = a\n  + a\n["a", a] "a" -> a', 'x = #\n  + #\n["#", #] "#" -> #'),
        (["1"], "Plan: 1 to add (main.tf:1) in us-1", "Plan: 1 to add (main.tf:1) in us-1"),
        (["red", "x"], "x", "#"),
        (['a"b\\c'], r'"a\"b\\c"', '"#"'),
        (['a"b'], r'"[\"a\\\"b\"]"', r'"[\"#\"]"'),
        (["a<é>"], r"a\u003cé\u003e a<\u00e9>", "# #"),
        (["a${b}%{c}"], "a$${b}%%{c}", "#"),
        (["a\x01\ab"], r"a\x01\ab", "#"),
        (["hunter2"], "aHVudGVyMg== and bWU6aHVudGVyMg==", "# and bWU6#"),
        (["hunter2!?"], "eDpodW50ZXIyIT8=, a=hunter2%21%3F", "eDpo#IT8=, a=#"),
        (["cafe\u0301"], "caf\u00e9", "#"),
        (["one\n  two\n}"], r"one\n  two\n}", "#"),
        (["one\r\n  two\n}"], "> one\n> two\n> }", "> #\n> #\n> }"),
    ],
)
def test_secrets_are_redacted_in_every_spelling(secrets, text, expected):
    assert Redactor(secrets).redact(text) == expected.replace("#", "[redacted]")


@pytest.mark.parametrize(
    ("value", "secrets"),
    [
        ('{"name": ["a", 1.50, true, null]}', {"a", "1.50"}),
        (r'"{\"name\": \"a\"}"', {'{"name": "a"}', "a"}),
        ('"{broken"', {"{broken"}),
    ],
)
def test_every_leaf_of_a_value_is_secret(value, secrets):
    assert set(secrets_in_value(exact_json.loads(value))) == secrets


@pytest.mark.parametrize(
    ("config", "secrets"),
    [
        ('credentials "host" { token = "a" }', {"a"}),
        ('{"credentials": {"host": {"token": "a"}}}', {"a"}),
        (r'token = "a\"b"', {r"a\"b", 'a"b'}),
        ("token = <<EOT\na\nEOT", {"a"}),
        ("token = unquoted", {"unquoted"}),
        ('token = "unclosed\n', {"unclosed"}),
        ('password = "a"\nurl = "https://me:b@host/"', {"a", "b"}),
        ('secret_suffix = "a"\nurl = "https://host:8080/"', set()),
    ],
)
def test_credentials_are_found_in_a_configuration(config, secrets):
    assert set(secrets_in_config(config)) == secrets


def test_the_fields_of_a_json_secret_are_redacted_whichever_way_it_came():
    secret = '{"password": "hunter2"}'
    variable = Variable(name="db", json_value=json.dumps(secret), secret=True)
    for request in InitRequest(secrets=[secret]), InitRequest(variables=[variable]):
        assert redactor_for(request, {}).redact('password = "hunter2"') == 'password = "[redacted]"'


def test_a_list_of_letters_leaves_a_message_readable():
    variable = Variable(name="subnets", json_value=json.dumps('["a","b"]'), secret=True)
    redactor = redactor_for(InitRequest(variables=[variable]), {})
    message = 'Invalid value for variable: a subnet must be a CIDR block, but got "b" of ["a","b"]'
    assert redactor.redact(message) == (
        'Invalid value for variable: a subnet must be a CIDR block, but got "[redacted]" '
        "of [redacted]"
    )


def test_the_password_in_a_proxys_url_is_redacted():
    redactor = redactor_for(InitRequest(), {"https_proxy": "http://me:hunter2@proxy:3128"})
    assert redactor.redact("me:hunter2@proxy") == "me:[redacted]@proxy"


seeded = settings(derandomize=True, max_examples=200, deadline=None, database=None)
# The text around these secrets has no capitals or digits, so any that is left is a leak.
SECRET_TEXT = st.from_regex(r"""[A-Z0-9É]([A-Z0-9É"\\<${}, \n]{0,10}[A-Z0-9É])?""", fullmatch=True)
AS_A_VALUE = ["{}", "  + x = {}", "got {} here", "[{}, null]", "~ x = {} -> null", "output: {}"]
PROSE = "Error: a value is required in 1 of 2 blocks, so it can be set at the top (main.tf:12)"


def redactor_of(values: list[str]) -> Redactor:
    variable = Variable(name="x", json_value=json.dumps(json.dumps(values)), secret=True)
    return redactor_for(InitRequest(variables=[variable]), {})


@seeded
@given(st.lists(SECRET_TEXT, min_size=1, max_size=4), st.sampled_from(AS_A_VALUE))
def test_no_secret_is_shown_as_a_value_however_short(secrets, template):
    redactor = redactor_of(secrets)
    for secret in secrets:
        quoted = json.dumps(secret)
        for text in template.format(quoted), template.format(json.dumps(quoted)), secret:
            assert not any(c.isupper() or c.isdigit() for c in redactor.redact(text))


@seeded
@given(st.text("ABC123", min_size=4), st.text("abc _"), st.text("abc _"))
def test_a_secret_of_four_characters_is_redacted_wherever_it_is(secret, before, after):
    assert redactor_of([secret]).redact(before + secret + after) == f"{before}[redacted]{after}"


@seeded
@given(st.lists(st.text("abeinost12", min_size=1, max_size=2), min_size=1))
def test_short_secrets_leave_a_sentence_alone(secrets):
    assert redactor_of(secrets).redact(PROSE) == PROSE


@pytest.mark.parametrize(
    "content",
    [
        'api_key = "hunter2"',
        '\ufeffapi_key="hunter2" # the live one\r\n',
        'keys = { live = "hunter2", other = ["x"] }',
        "api_key = <<EOT\nhunter2\nEOT",
        "db:\n  key: hunter2  # the live one",
        "db:\n  'the key': 'hunter2'",
        "users:\n  - name: me\n    key: hunter2",
        "the key: &shared !!str hunter2",
        "keys:\n  - hunter2",
        "keys: [one, hunter2]",
        "db: {key: hunter2, port: 5432}",
        "[default]\nkey=hunter2",
        "export KEY=hunter2",
        "machine host login me password hunter2",
        "<server><key>hunter2</key></server>",
    ],
)
def test_each_value_in_a_secret_file_of_settings_is_redacted_and_its_keys_are_not(content):
    variable = Variable(name="x", json_value=json.dumps(content), secret=True)
    for request in (
        InitRequest(mapped_files=[{"content": content.encode()}]),
        InitRequest(variables=[variable]),
    ):
        redacted = redactor_for(request, {}).redact('api_key and key are "hunter2"')
        assert redacted == 'api_key and key are "[redacted]"'
