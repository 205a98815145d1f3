"""Redacts secrets from text, in each of the spellings that tofu gives them.

tofu hides only what a module marks as sensitive, and whoever supplies a secret is often not the
module's author.

A secret, each of its lines and each value inside it is redacted according to its length:

- Four characters or more: wherever it appears.
- Three characters: wherever it is a whole word.
- One or two characters: wherever it stands as a value, such as in quotes, in a list, after `=` or
  alone on a line. In a sentence it stays, or the secret "a" would make every message unreadable.
"""

import base64
import json
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from urllib.parse import quote_plus

from midplan.proto.v1.runner_pb2 import InitRequest, Variable
from midplan.runner import exact_json
from midplan.runner.config_values import values_in_text

MARK = "[redacted]"
_SHORTEST_ENCODED = 6

_CREDENTIAL = re.compile(
    r"""(?:token|password|secret|secret_key|access_key)"?\s*[=:]\s*
        (?: "(?P<quoted>(?:[^"\\\n]|\\.)*)
          | <<-?(?P<tag>\w+)\s(?P<heredoc>(?s:.*?))\n\s*(?P=tag)
          | (?P<bare>\S+) )
      | ://[^/\s:@"]*:(?P<url>[^/\s@"]+)@""",
    re.VERBOSE | re.IGNORECASE,
)
# An escaped line break or tab ends a word, although its last character is a letter.
_AS_WORD = r"(?:(?<!\w)|(?<=\\[nrt]))(?=({})(?!\w))"
_AS_VALUE = r"""(?m)(?:^|["'=:\[,]|[-+>] |\\n)[ \t]*({})(?=[ \t\r]*(?:$|["',\]}}\\]|->))"""
_GO_JSON = {ord(char): f"\\u{ord(char):04x}" for char in "<>&\u2028\u2029"}
_GO_QUOTED = dict(zip('\a\b\f\n\r\t\v"\\', 'abfnrtv"\\', strict=True))


class Redactor:
    def __init__(self, secrets: Iterable[str] = ()) -> None:
        self._secrets = frozenset(secrets)
        spellings = {
            spelling
            for secret in self._secrets
            for piece in _pieces(secret)
            for spelling in spellings_of(piece) | _encodings(piece)
        }
        self._long = [spelling for spelling in spellings if len(spelling) > 3]
        words = [spelling for spelling in spellings if len(spelling) == 3]
        values = [spelling for spelling in spellings if len(spelling) < 3]
        self._patterns = [
            re.compile(pattern.format("|".join(map(re.escape, sorted(short, reverse=True)))))
            for pattern, short in ((_AS_WORD, words), (_AS_VALUE, values))
            if short
        ]

    def including(self, secrets: Iterable[str]) -> "Redactor":
        return Redactor([*self._secrets, *secrets])

    def finds(self, text: str) -> bool:
        return any(self._spans(text))

    def redact(self, text: str) -> str:
        # Replacing one secret at a time would leave the ends of two that overlap.
        parts, position = [], 0
        for start, end in sorted(self._spans(text)):
            if start >= position:
                parts += [text[position:start], MARK]
            position = max(position, end)
        return "".join([*parts, text[position:]])

    def _spans(self, text: str) -> Iterator[tuple[int, int]]:
        for spelling in self._long:
            start = text.find(spelling)
            while start >= 0:
                yield start, start + len(spelling)
                start = text.find(spelling, start + 1)
        for pattern in self._patterns:
            yield from (match.span(1) for match in pattern.finditer(text))


def redactor_for(request: InitRequest, env: Mapping[str, str]) -> Redactor:
    secrets = list(request.secrets)
    secrets += [setting.value for setting in request.backend_settings if setting.secret]
    files = [file.content.decode(errors="replace") for file in request.mapped_files]
    proxies = [value for name, value in env.items() if name.lower().endswith("_proxy")]
    found = [*secrets_in_value(secrets + files), *secrets_in_variables(request.variables)]
    found += [value for secret in found for value in values_in_text(secret)]
    for config in request.cli_config, request.backend_hcl, *secrets, *files, *proxies:
        found += secrets_in_config(config)
    return Redactor(found)


def secrets_in_variables(variables: Iterable[Variable]) -> Iterator[str]:
    for variable in variables:
        if variable.secret:
            yield from secrets_in_value(exact_json.loads(variable.json_value))


def secrets_in_value(value: object) -> Iterator[str]:
    """Yields every string and number in a value from `exact_json`. Keys do not count as secret."""
    match value:
        case exact_json.Number(text):
            yield text
        case str():
            yield value
            # A plan shows a string that holds JSON as a structure, one field at a time.
            if value.lstrip().startswith(("{", "[")):
                with suppress(ValueError, RecursionError):
                    yield from secrets_in_value(exact_json.loads(value))
        case dict():
            yield from secrets_in_value(list(value.values()))
        case list():
            for item in value:
                yield from secrets_in_value(item)


def secrets_in_config(hcl: str) -> Iterator[str]:
    """Yields the credentials in a configuration or a URL, even one that does not parse."""
    for match in _CREDENTIAL.finditer(hcl):
        if text := match["quoted"] or match["heredoc"] or match["bare"] or match["url"]:
            yield text
            with suppress(ValueError):
                yield json.loads(f'"{text}"')


def _pieces(secret: str) -> set[str]:
    # A line of punctuation alone, such as a closing brace, reveals nothing and is everywhere.
    lines = {line.strip() for line in secret.splitlines() if any(map(str.isalnum, line))}
    return {secret, *lines} if secret.strip() else set()


def spellings_of(text: str) -> set[str]:
    # tofu normalises every string that it reads.
    plain = {text, unicodedata.normalize("NFC", text)}
    once = plain.union(*map(_escaped, plain))
    # A result of jsonencode() that is then shown in quotes has been escaped twice.
    return once.union(*map(_escaped, once))


def _encodings(text: str) -> set[str]:
    """Returns the text as base64encode() and urlencode() show it, even inside a longer text."""
    data = text.encode(errors="replace")
    if len(data) < _SHORTEST_ENCODED:
        return set()
    # base64 takes three bytes at a time, so a longer text can cut the secret in three ways.
    whole_groups = (data[start : len(data) - (len(data) - start) % 3] for start in range(3))
    return {base64.b64encode(part).decode() for part in (data, *whole_groups)} | {quote_plus(data)}


def _escaped(text: str) -> set[str]:
    as_json = json.dumps(text, ensure_ascii=False)[1:-1]
    forms = {as_json, as_json.translate(_GO_JSON), json.dumps(text)[1:-1]}
    if not text.isprintable():
        forms.add("".join(map(_go_quoted, text)))
    return forms | {form.replace("${", "$${").replace("%{", "%%{") for form in forms}


def _go_quoted(char: str) -> str:
    if char in _GO_QUOTED:
        return "\\" + _GO_QUOTED[char]
    if char.isprintable():
        return char
    code = ord(char)
    if code < 0x80:
        return f"\\x{code:02x}"
    return f"\\u{code:04x}" if code < 0x10000 else f"\\U{code:08x}"
