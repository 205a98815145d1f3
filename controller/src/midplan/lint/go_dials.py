"""Reports each grpc-go dial in a Go file, and what its options leave unguarded."""

from collections.abc import Collection, Iterator, Sequence

from tree_sitter import Node

from midplan.lint.findings import Finding, Kind
from midplan.lint.go_contexts import Contexts
from midplan.lint.go_file import GRPC, GoFile, arguments, line_of, operands, source_of
from midplan.lint.go_options import OptionReader, Options

# How many arguments each function takes before its options.
_DIALS = {"NewClient": 1, "Dial": 1, "DialContext": 2}
_KEEPALIVE = "WithKeepaliveParams"


def find_dials(file: GoFile) -> list[Node]:
    return [node for node in file.nodes if file.calls(node, GRPC) in _DIALS]


def check_dials(
    file: GoFile, dials: Sequence[Node], bounded: Collection[Node]
) -> Iterator[Finding]:
    """`bounded` has each WithDefaultServiceConfig whose config gives every call a timeout."""
    reader, contexts = OptionReader(file), Contexts(file)
    for dial in dials:
        options = reader.read(arguments(dial)[_DIALS[file.calls(dial, GRPC)] :])
        if dial.has_error:
            options = options.then(Options(hidden=dial))
        kind, message = _keepalive(file, options, bounded)
        yield Finding(kind, (), message, line=line_of(dial))
        yield from _blocking(file, contexts, dial, options)
    yield from _dials_elsewhere(file, reader.reached)
    params = [
        _local_value(file, argument)
        for node in file.nodes
        if file.calls(node, GRPC) == "WithConnectParams"
        for argument in arguments(node)
    ]
    for node in dict.fromkeys(params):
        yield from _backoff(file, node)


def _keepalive(file: GoFile, options: Options, bounded: Collection[Node]) -> tuple[Kind, str]:
    hidden = options.hidden and f"Lint cannot see all the options in `{file.quote(options.hidden)}`"
    if keepalive := options.found.get(_KEEPALIVE):
        where = f"line {line_of(keepalive)}"
        if _KEEPALIVE not in options.sure:
            return Kind.UNSEEN, f"Lint cannot see whether this dial gets the keepalive at {where}."
        message = f"This dial sets keepalive, at {where}. Lint does not check its times."
        return (Kind.UNSEEN, f"{message} {hidden}.") if hidden else (Kind.NOTE, message)
    if hidden:
        return Kind.UNSEEN, f"{hidden}, so it cannot tell whether this dial sets keepalive."
    message = "This dial sets no keepalive, so a call to a frozen or cut-off worker can last until"
    config = "WithDefaultServiceConfig"
    if config in options.sure and options.found[config] in bounded:
        return Kind.NOTE, f"{message} the timeout in its service config."
    return Kind.NO_KEEPALIVE, (
        f"{message} its deadline, or for ever if it has none. Lint has not checked that each call "
        "has one. Add grpc.WithKeepaliveParams, and let the server accept its pings."
    )


def _blocking(file: GoFile, contexts: Contexts, dial: Node, options: Options) -> Iterator[Finding]:
    """NewClient ignores the options that make the two older functions wait for a connection."""
    name = file.calls(dial, GRPC)
    blocks = options.found.keys() & {"WithBlock", "WithReturnConnectionError"}
    if name == "NewClient" or not blocks or "WithTimeout" in options.sure:
        return
    has_deadline = contexts.trace(arguments(dial)[0])[0] if name == "DialContext" else False
    if has_deadline:
        return
    certain = blocks & options.sure and not options.hidden and "WithTimeout" not in options.found
    if certain and has_deadline is False:
        kind = Kind.WAITS_FOR_EVER
        message = (
            "This dial blocks until it connects, and has no deadline, so it can wait for ever for "
            "a dead worker. Use grpc.NewClient, which does not block."
        )
    else:
        kind = Kind.UNSEEN
        message = "This dial may block until it connects. Lint cannot see if it has a deadline."
    yield Finding(kind, (), message, line=line_of(dial))


def _dials_elsewhere(file: GoFile, reached: Collection[Node]) -> Iterator[Finding]:
    """Signs of a dial that lint cannot read, such as one that a library makes."""
    reported = set()
    for node in file.nodes:
        name, parent = file.member(node, GRPC), file.parents.get(node, node)
        if name in _DIALS and parent.child_by_field_name("function") != node:
            message = f"{file.quote(node)} is used as a value. Lint cannot see the dials it makes."
            yield Finding(Kind.UNSEEN, (), message, line=line_of(node))
        is_stray = name.startswith("With") and parent not in reached
        if is_stray and file.functions[node] not in reported:
            reported.add(file.functions[node])
            message = (
                f"Lint cannot see the dial that gets {file.quote(node)}, and has not checked it. "
                "A library or another function may make that dial."
            )
            yield Finding(Kind.UNSEEN, (), message, line=line_of(node))


def _local_value(file: GoFile, node: Node) -> Node:
    """Another file can change a package's variable, so only a local one stands for its value."""
    writes = file.writes(node)
    is_local = bool(writes) and file.functions[writes[0].statement] != file.root
    return (file.only_value(node) if is_local else None) or node


def _backoff(file: GoFile, params: Node) -> Iterator[Finding]:
    """grpc-go takes ConnectParams whole, and gives no default to a field that is left out."""
    if params.type != "composite_literal" or params.has_error:
        message = f"Lint cannot see whether `{file.quote(params)}` sets ConnectParams.Backoff."
        yield Finding(Kind.UNSEEN, (), message, line=line_of(params))
        return
    # A literal with no keys has to give every field.
    fields = operands(params.child_by_field_name("body"))
    if all(f.type == "keyed_element" and source_of(operands(f)[0]) != "Backoff" for f in fields):
        message = (
            "These ConnectParams have no Backoff. grpc-go takes that for zero, not for its "
            "default, and reconnects to a dead worker in a busy loop. Add "
            "`Backoff: backoff.DefaultConfig`."
        )
        yield Finding(Kind.NO_BACKOFF, (), message, line=line_of(params))
