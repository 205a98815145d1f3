"""Reports each call option in a Go file that makes a call wait for ready."""

from collections.abc import Iterator

from tree_sitter import Node

from midplan.lint.findings import Finding, Kind
from midplan.lint.go_contexts import Contexts
from midplan.lint.go_file import GRPC, GoFile, arguments, called, line_of
from midplan.lint.go_options import OptionReader
from midplan.lint.go_strings import Strings

_WAITS_IF = {"WaitForReady": "true", "FailFast": "false"}


def check_waiting(file: GoFile, strings: Strings) -> Iterator[Finding]:
    """A call option overrides the service config, so it can bring the wait back."""
    defaults, contexts = OptionReader(file), Contexts(file)
    for node in file.nodes:
        if file.calls(node, GRPC) == "WithDefaultCallOptions":
            defaults.read(arguments(node))
    for option in file.nodes:
        name = file.calls(option, GRPC)
        if name not in _WAITS_IF or len(arguments(option)) != 1:
            continue
        value = strings.evaluate(arguments(option)[0])
        known = all(piece.known for piece in value)
        if known and "".join(piece.text for piece in value) != _WAITS_IF[name]:
            continue
        if option in defaults.reached:
            kind, message = _as_default(file.quote(option), known)
        elif known:
            kind, message = _on_one_call(file, contexts, option)
        else:
            kind = Kind.UNSEEN
            message = f"Lint cannot work out whether {file.quote(option)} makes a call wait."
        yield Finding(kind, (), message, line=line_of(option))


def _as_default(option: str, known: bool) -> tuple[Kind, str]:
    if not known:
        return Kind.UNRESOLVED, f"Lint cannot work out whether {option} makes every call wait."
    return Kind.WAITS_FOR_EVER, (
        f"{option} is a default call option, which overrides the service config. When the worker "
        "dies, a call with no deadline can wait for ever. Pass the option only to a health check "
        "that has a deadline."
    )


def _on_one_call(file: GoFile, contexts: Contexts, option: Node) -> tuple[Kind, str]:
    holder = file.parents[option]
    call = file.parents.get(holder, holder)
    # Every method of a generated client takes a context first, and its options last.
    context = holder.named_child(0) or option
    is_method = holder.type == "argument_list" and "." in called(call)
    if not is_method or context == option or context.type == "comment":
        return Kind.UNSEEN, (
            f"Lint cannot see which calls get {file.quote(option)}. Each needs a deadline, or it "
            "can wait for ever when the worker dies."
        )
    subject = f"{called(call).rpartition('.')[2]} is called with {file.quote(option)}"
    has_deadline, origin = contexts.trace(context)
    source = f"`{file.quote(origin)}` at line {line_of(origin)}"
    if has_deadline:
        return Kind.NOTE, f"{subject}. Its context has a deadline, from {source}."
    if has_deadline is None:
        return Kind.UNSEEN, (
            f"{subject}. Lint cannot see whether `{file.quote(origin)}` has a deadline, such as "
            "one that a caller sets. With none, the call can wait for ever when the worker is dead."
        )
    return Kind.WAITS_FOR_EVER, (
        f"{subject}, and its context, from {source}, has no deadline. Unless a service config or "
        "an interceptor adds one, the call can wait for ever when the worker is dead. Use "
        "context.WithTimeout."
    )
