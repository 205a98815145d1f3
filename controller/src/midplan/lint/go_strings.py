"""Works out the strings in one Go file without running it.

It follows literals, constants, variables that are assigned once, `+` and fmt.Sprintf. Any other
expression stays in the string as an unknown piece.
"""

import ast
import re
from collections.abc import Iterator
from typing import NamedTuple

from tree_sitter import Node

from midplan.base.documents import MAX_BYTES
from midplan.lint.go_file import MAX_DEPTH, GoFile, arguments, called, line_of, operands, source_of

# Nearly every template that names a balancer uses one of these constants of grpc-go.
_BALANCERS = {
    "roundrobin.Name": "round_robin",
    "pickfirst.Name": "pick_first",
    "grpc.PickFirstBalancerName": "pick_first",
}
_VERB = re.compile(r"%(?P<flags>[-+# 0-9.*]*)(?:\[(?P<index>[0-9]{1,4})\])?(?P<verb>[a-zA-Z%])")


class Piece(NamedTuple):
    """One character and its line in the file, or the source text of an unknown expression."""

    text: str
    line: int
    known: bool = True


class Strings:
    def __init__(self, file: GoFile) -> None:
        self._file = file
        self.followed: set[Node] = set()
        """Every expression that `evaluate` has used as a part of another."""
        self._budget = min(4 * MAX_BYTES, 200 * len(file.source))

    def evaluate(self, node: Node, depth: int = 0) -> list[Piece]:
        """The expression's value as text. Raises OverflowError if the file costs too much."""
        if depth:
            self.followed.add(node)
        pieces = self._evaluate(node, depth + 1) if depth < MAX_DEPTH else None
        if pieces is None:
            pieces = [self._unknown(node)]
        self._spend(len(pieces) + 10)
        return pieces

    def _unknown(self, node: Node) -> Piece:
        return Piece(self._file.quote(node), line_of(node), known=False)

    def _spend(self, work: int) -> None:
        self._budget -= work
        if self._budget < 0:
            raise OverflowError

    def _evaluate(self, node: Node, depth: int) -> list[Piece] | None:
        if node.has_error:
            return None
        match node.type:
            case "raw_string_literal":
                lines = enumerate(re.split("(?<=\n)", source_of(node)[1:-1]), line_of(node))
                return [Piece(character, number) for number, line in lines for character in line]
            case "interpreted_string_literal":
                return _unquote(node)
            case "int_literal" | "float_literal":
                return _number(node)
            case "true" | "false":
                return _pieces(source_of(node), node)
            case "selector_expression" if source_of(node) in _BALANCERS:
                return _pieces(_BALANCERS[source_of(node)], node)
            case "identifier" if value := self._file.only_value(node):
                return self.evaluate(value, depth)
            case "parenthesized_expression":
                return self.evaluate(operands(node)[0], depth)
            case "binary_expression" if _is_sum(node):
                return self._concatenate(node, depth)
            case "call_expression" if called(node) == "fmt.Sprintf" and arguments(node):
                return list(self._format(node, depth))
            case "call_expression" if called(node) in ("string", "strconv.Itoa"):
                return self.evaluate(arguments(node)[0], depth) if arguments(node) else None
        return None

    def _concatenate(self, node: Node, depth: int) -> list[Piece] | None:
        terms = []
        while _is_sum(node):
            node, right = operands(node)
            self.followed.add(node)
            terms.append(right)
        values = [self.evaluate(term, depth) for term in (node, *reversed(terms))]
        # The sum of two numbers is no concatenation.
        if all(re.fullmatch(r"[0-9.]+", "".join(p.text for p in value)) for value in values):
            return None
        return [piece for value in values for piece in value]

    def _format(self, call: Node, depth: int) -> Iterator[Piece]:
        template, *values = (self.evaluate(argument, depth) for argument in arguments(call))
        if not all(piece.known for piece in template):
            yield self._unknown(call)
            return
        end = index = 0
        for verb in _VERB.finditer("".join(piece.text for piece in template)):
            yield from template[end : verb.start()]
            end, line = verb.end(), template[verb.start()].line
            if verb["verb"] == "%":
                yield Piece("%", line)
                continue
            index = int(verb["index"] or index + 1)
            value = values[index - 1] if 0 < index <= len(values) else None
            self._spend(len(value or ()))
            if value is None or verb["flags"] or verb["verb"] not in "sdvtfgq":
                yield Piece(verb[0], line, known=False)
            elif verb["verb"] == "q":
                yield from (Piece('"', line), *value, Piece('"', line))
            else:
                yield from value
        yield from template[end:]


def _is_sum(node: Node) -> bool:
    operator = node.child_by_field_name("operator")
    return node.type == "binary_expression" and source_of(operator) == "+"


def _number(node: Node) -> list[Piece] | None:
    """A number as Go prints it. The literal may have underscores, or be in another base."""
    text = source_of(node).replace("_", "")
    try:
        if node.type == "float_literal":
            return _pieces(str(float(text)).removesuffix(".0"), node)
        return _pieces(str(int(text, 8 if re.fullmatch("0[0-9]+", text) else 0)), node)
    except ValueError:
        return None


def _unquote(node: Node) -> list[Piece] | None:
    """Go's escape sequences are a subset of Python's."""
    try:
        return _pieces(ast.literal_eval(source_of(node)), node)
    except (SyntaxError, ValueError):
        return None


def _pieces(text: str, node: Node) -> list[Piece]:
    line = line_of(node)
    return [Piece(character, line) for character in text]
