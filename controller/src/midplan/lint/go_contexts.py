"""Says whether a Go context plainly has a deadline, or plainly has none."""

from bisect import bisect_right
from typing import NamedTuple

from tree_sitter import Node

from midplan.lint.go_file import GRPC, MAX_DEPTH, GoFile, Write, arguments

_SET_ONE = ("WithTimeout", "WithTimeoutCause", "WithDeadline", "WithDeadlineCause")
_HAVE_NONE = ("Background", "TODO", "WithoutCancel")
_INHERIT = {
    "context": ("WithCancel", "WithCancelCause", "WithValue"),
    f"{GRPC}/metadata": ("AppendToOutgoingContext", "NewOutgoingContext"),
}


class Context(NamedTuple):
    has_deadline: bool | None
    """None if lint cannot tell."""
    origin: Node
    """The expression that settles it, or the one that lint could not follow."""


class Contexts:
    def __init__(self, file: GoFile) -> None:
        self._file = file
        self._in_one_block: dict[Write, bool] = {}

    def trace(self, node: Node) -> Context:
        file = self._file
        for _ in range(MAX_DEPTH):
            name = file.calls(node, "context")
            if name in _SET_ONE or name in _HAVE_NONE:
                return Context(name in _SET_ONE, node)
            inherits = any(file.calls(node, path) in names for path, names in _INHERIT.items())
            parent = next(iter(arguments(node)), None) if inherits else self._value(node)
            if parent is None:
                break
            node = parent
        return Context(None, node)

    def _value(self, name: Node) -> Node | None:
        """What a local variable holds where it is used, if no branch or closure can change that."""
        file, writes = self._file, self._file.writes(name)
        if not writes:
            return None
        first = writes[0]
        function = file.functions[first.statement]
        if function == file.root or function.has_error:
            return None
        if len(writes) == 1:
            return first.value
        if first not in self._in_one_block:
            self._in_one_block[first] = len(set(map(file.block_of, writes))) == 1
        if not self._in_one_block[first] or file.functions[name] != function:
            return None
        before = bisect_right(writes, name.start_byte, key=lambda write: write.statement.end_byte)
        return writes[before - 1].value if before else None
