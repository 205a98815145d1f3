import json

import pytest

from midplan.proto.v1.runner_pb2 import InitRequest, Variable
from midplan.runner import exact_json
from midplan.runner.redaction import Redactor, secrets_in_config, secrets_in_value
from midplan.runner.workspace import redactor_for


@pytest.mark.parametrize(
    ("secrets", "text", "expected"),
    [
        ([], "a hunter2 b", "a hunter2 b"),
        (["", " \n"], "a b", "a b"),
        (["hunter2"], "a hunter2 b hunter2", "a # b #"),
        (["abcd", "cdef"], "-abcdef-", "-#-"),
        (["aba"], "-ababa-", "-#-"),
        (["red", "x"], "x", "#"),
        (['a"b\\c'], r'"a\"b\\c"', '"#"'),
        (['a"b'], r'"[\"a\\\"b\"]"', r'"[\"#\"]"'),
        (["a<é>"], r"a\u003cé\u003e a<\u00e9>", "# #"),
        (["a${b}%{c}"], "a$${b}%%{c}", "#"),
        (["a\x01\ab"], r"a\x01\ab", "#"),
        (["cafe\u0301"], "caf\u00e9", "#"),
        (["one\n  two\n}"], r"one\n  two\n}", "#"),
        (["one\r\n  two\n}"], "> one\n> two\n> }", "> #\n> #\n> }"),
    ],
)
def test_secrets_are_struck_in_every_spelling(secrets, text, expected):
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


def test_the_fields_of_a_json_secret_are_struck_whichever_way_it_came():
    secret = '{"password": "hunter2"}'
    variable = Variable(name="db", json_value=json.dumps(secret), secret=True)
    for request in InitRequest(secrets=[secret]), InitRequest(variables=[variable]):
        assert redactor_for(request).redact('password = "hunter2"') == 'password = "[redacted]"'
