"""Finds the values in a secret that is itself a file of settings, since tofu shows each alone.

The file may be tfvars, YAML, TOML, INI, dotenv, netrc or XML. It is not parsed as any of them, so
a file that is malformed gives up its values too.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress

_QUOTED = re.compile(r"""(?<!\\)"((?:[^"\\\n]|\\.)*)"(\s*[:=])?|'((?:[^'\n]|'')*)'(\s*[:=])?""")
_SETTING = re.compile(r"""["']?[\w./ -]{1,200}["']?(?:\s{0,200}=|:\s)\s*(.*)|(?:- +)+(.*)""")
_ANCHOR_OR_TAG = re.compile(r"^(?:[&!]\S*\s+)+")
_IN_BRACKETS = re.compile(r"[\[{,]\s*(?:[\w.-]+\s*(?:=|:\s))?([^\[\]{},\"']*)")
_ELSEWHERE = re.compile(r">([^<>]+)</|\bpassword\s+([^\s=:]\S*)")
_COMMENT = re.compile(r"\s(?:#|//|;)")
_NO_SECRET = ("true", "false", "null")


def values_in_text(text: str) -> Iterator[str]:
    for line in text.removeprefix("\ufeff").splitlines():
        for value in map(str.strip, _values_in_line(line.strip())):
            if any(map(str.isalnum, value)) and value.lower() not in _NO_SECRET:
                yield value


def _values_in_line(line: str) -> Iterator[str]:
    for double, double_is_key, single, single_is_key in _QUOTED.findall(line):
        if double and not double_is_key:
            yield double
            with suppress(ValueError):
                yield json.loads(f'"{double}"').replace("$${", "${").replace("%%{", "%{")
        if single and not single_is_key:
            yield single.replace("''", "'")
    for element, password in _ELSEWHERE.findall(line):
        yield element or password
    if setting := _SETTING.fullmatch(line):
        value = _ANCHOR_OR_TAG.sub("", setting[1] or setting[2] or "")
        if value.startswith(("[", "{")):
            yield from _IN_BRACKETS.findall(value)
        elif not value.startswith(('"', "'", "<<")):
            yield from (value, _COMMENT.split(value)[0])
