"""Finds the gRPC options in a call's arguments, through slice literals, variables and `append`."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from tree_sitter import Node

from midplan.lint.go_file import (
    GRPC,
    MAX_DEPTH,
    GoFile,
    Write,
    arguments,
    called,
    operands,
    source_of,
)

_WANTED = (
    *("WithKeepaliveParams", "WithDefaultServiceConfig"),
    *("WithBlock", "WithReturnConnectionError", "WithTimeout"),
)


@dataclass(frozen=True)
class Options:
    found: dict[str, Node] = field(default_factory=dict)
    """The last call of each option that lint has a use for."""
    sure: frozenset[str] = frozenset()
    """The names in `found` whose call is in the list whichever way the program branches."""
    hidden: Node | None = None
    """The first expression that may hold any option."""

    def then(self, later: "Options") -> "Options":
        sure = (self.sure - later.found.keys()) | later.sure
        return Options(self.found | later.found, sure, self.hidden or later.hidden)

    def perhaps(self) -> "Options":
        return replace(self, sure=frozenset())


class OptionReader:
    """Reads each variable once, however many calls use it."""

    def __init__(self, file: GoFile) -> None:
        self._file = file
        self._variables: dict[Write, Options] = {}
        self.reached: set[Node] = set()
        """The call of every option in the lists that were read."""

    def read(self, nodes: Iterable[Node], depth: int = 0) -> Options:
        options = Options()
        for node in nodes:
            options = options.then(self._read(node, depth + 1))
        return options

    def _read(self, node: Node, depth: int) -> Options:
        if depth > MAX_DEPTH or node.has_error:
            return Options(hidden=node)
        name = self._file.calls(node, GRPC)
        if name and name not in ("DialOption", "CallOption"):
            self.reached.add(node)
            return Options({name: node}, frozenset([name])) if name in _WANTED else Options()
        match node.type:
            case "variadic_argument" | "parenthesized_expression" | "literal_element":
                return self.read(operands(node), depth)
            case "composite_literal" if operands(node)[0].type == "slice_type":
                return self.read(operands(node.child_by_field_name("body")), depth)
            case "call_expression" if called(node) == "append":
                return self.read(arguments(node), depth)
            case "call_expression" | "nil" if _is_empty(node):
                return Options()
            case "identifier" if writes := self._file.writes(node):
                if writes[0] not in self._variables:
                    # A variable that is built from itself in any other way than `append` is hidden.
                    self._variables[writes[0]] = Options(hidden=node)
                    self._variables[writes[0]] = self._variable(node, writes, depth)
                options = self._variables[writes[0]]
                changes_later = len(writes) > 1 and writes[-1].statement.end_byte > node.start_byte
                return options.perhaps() if changes_later else options
        return Options(hidden=node)

    def _variable(self, name: Node, writes: list[Write], depth: int) -> Options:
        file, (first, *changes) = self._file, writes
        function = file.functions[first.statement]
        # Another file can change a package's variable, and a syntax error can hide a change.
        options = Options(hidden=name if function == file.root or function.has_error else None)
        if first.value:
            options = options.then(self._read(first.value, depth + 1))
        elif first.statement.type != "var_spec" or first.statement.child_by_field_name("value"):
            options = Options(hidden=name)
        for write in changes:
            if not write.value:
                options = options.then(Options(hidden=name)).perhaps()
                continue
            parts = arguments(write.value) if called(write.value) == "append" else []
            if parts and file.writes(parts[0]) is writes:
                added = self.read(parts[1:], depth)
            else:
                options, added = options.perhaps(), self._read(write.value, depth + 1).perhaps()
            always = file.block_of(write) == file.block_of(first)
            options = options.then(added if always else added.perhaps())
        return options


def _is_empty(node: Node) -> bool:
    """A slice that is made with a length gets its elements in ways that lint does not follow."""
    if called(node) == "make":
        return [source_of(length) for length in arguments(node)[1:2]] == ["0"]
    return node.type == "nil"
