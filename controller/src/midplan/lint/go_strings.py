"""Works out the strings in one Go file without running it.

It follows literals, constants, variables that are assigned once, `+` and fmt.Sprintf. Any other
expression stays in the string as an unknown piece.
"""

import ast
import re
from collections import ChainMap
from collections.abc import Iterator
from typing import NamedTuple

import tree_sitter_go
from tree_sitter import Language, Node, Parser

from midplan.base.documents import MAX_BYTES

_SCOPES = {
    *("function_declaration", "method_declaration", "func_literal", "function_type", "block"),
    *("if_statement", "for_statement", "expression_switch_statement", "type_switch_statement"),
    *("expression_case", "type_case", "communication_case", "default_case", "method_elem"),
}
# For each kind of declaration, the field with its names and the field with their values.
_DECLARATIONS = {
    "const_spec": ("name", "value"),
    "var_spec": ("name", "value"),
    "short_var_declaration": ("left", "right"),
    "parameter_declaration": ("name", ""),
    "variadic_parameter_declaration": ("name", ""),
    "range_clause": ("left", ""),
    "receive_statement": ("left", ""),
    "type_switch_statement": ("alias", ""),
}
# Nearly every template that names a balancer uses one of these constants of grpc-go.
_BALANCERS = {
    "roundrobin.Name": "round_robin",
    "pickfirst.Name": "pick_first",
    "grpc.PickFirstBalancerName": "pick_first",
}
_VERB = re.compile(r"%(?P<flags>[-+# 0-9.*]*)(?:\[(?P<index>[0-9]{1,4})\])?(?P<verb>[a-zA-Z%])")
_MAX_DEPTH = 100


class Piece(NamedTuple):
    """One character and its line in the file, or the source text of an unknown expression."""

    text: str
    line: int
    known: bool = True


def source_of(node: Node | None) -> str:
    return node.text.decode() if node and node.text else ""


def line_of(node: Node) -> int:
    return node.start_point[0] + 1


def operands(node: Node | None) -> list[Node]:
    """The expressions in a list of arguments or values, or on both sides of an operator."""
    return [child for child in node.named_children if child.type != "comment"] if node else []


def arguments(call: Node) -> list[Node]:
    return operands(call.child_by_field_name("arguments"))


def called(node: Node) -> str:
    """What a call names, such as `fmt.Sprintf`. It is empty for any other node."""
    function = node.child_by_field_name("function")
    if function and function.type == "selector_expression":
        package, name = operands(function)[0], source_of(function.child_by_field_name("field"))
        return f"{source_of(package) if package.type == 'identifier' else ''}.{name}"
    return source_of(function) if function and function.type == "identifier" else ""


class GoFile:
    def __init__(self, text: str) -> None:
        self._source = text.encode()
        self.root = Parser(Language(tree_sitter_go.language())).parse(self._source).root_node
        self.nodes: list[Node] = []
        """Every named node, in the order of the file."""
        self.followed: set[Node] = set()
        """Every expression that `evaluate` has used as a part of another."""
        self._values: dict[Node, Node | None] = {}
        self._declarations: dict[Node, Node] = {}
        self._budget = 4 * MAX_BYTES
        self._bind_names()

    def evaluate(self, node: Node, depth: int = 0) -> list[Piece]:
        """The expression's value as text. Raises OverflowError past a fixed amount of work."""
        if depth:
            self.followed.add(node)
        pieces = self._evaluate(node, depth + 1) if depth < _MAX_DEPTH else None
        if pieces is None:
            pieces = [self._unknown(node)]
        self._spend(len(pieces) + 10)
        return pieces

    def _unknown(self, node: Node) -> Piece:
        opening = self._source[node.start_byte : min(node.end_byte, node.start_byte + 60)]
        return Piece(" ".join(opening.decode(errors="ignore").split()), line_of(node), known=False)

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
            case "int_literal" | "float_literal" | "true" | "false":
                return _pieces(source_of(node), node)
            case "selector_expression" if source_of(node) in _BALANCERS:
                return _pieces(_BALANCERS[source_of(node)], node)
            case "identifier" if value := self._values.get(self._declarations.get(node, node)):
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

    def _bind_names(self) -> None:
        """Finds the declaration of each identifier, and forgets the values that may change."""
        package: dict[str, Node] = {}
        changed: list[Node] = []
        unbound: list[Node] = []
        # A declaration is visited a second time, after its value, which is when its name applies.
        stack = [(self.root, ChainMap(package), False)]
        while stack:
            node, scope, leaving = stack.pop()
            if leaving:
                changed += self._declare(node, scope)
                continue
            self.nodes.append(node)
            if node.type in _SCOPES and len(scope.maps) < _MAX_DEPTH:
                scope = scope.new_child()
            if node.type == "type_switch_statement":
                self._declare(node, scope)
            elif node.type in _DECLARATIONS:
                stack.append((node, scope, True))
            elif node.type == "identifier" and (declaration := scope.get(source_of(node))):
                self._declarations[node] = declaration
            elif node.type == "identifier":
                unbound.append(node)
            changed += _changed_by(node)
            stack += [(child, scope, False) for child in reversed(node.named_children)]
        # A name in the package's scope may be used above its declaration.
        for node in unbound:
            self._declarations[node] = package.get(source_of(node), node)
        for node in changed:
            self._values[self._declarations.get(node, node)] = None

    def _declare(self, node: Node, scope: ChainMap[str, Node]) -> list[Node]:
        """Adds the declared names to the scope, and returns those that `:=` only assigns to."""
        names_field, values_field = _DECLARATIONS[node.type]
        names = [name for name in node.children_by_field_name(names_field) if name.is_named]
        if names and names[0].type == "expression_list":
            names = operands(names[0])
        values = operands(node.child_by_field_name(values_field))
        assigned = []
        for index, name in enumerate(names):
            only_assigns = any(child.type == "=" for child in node.children) and not values
            if only_assigns or source_of(name) in scope.maps[0]:
                assigned.append(name)
            else:
                scope[source_of(name)] = name
                self._values[name] = values[index] if len(values) == len(names) else None
        return assigned


def _changed_by(node: Node) -> list[Node]:
    """The variables that a statement assigns to, or whose address an expression takes."""
    if node.type == "assignment_statement":
        return operands(node.child_by_field_name("left"))
    takes_address = node.type == "unary_expression" and node.children[0].type == "&"
    return (
        operands(node) if takes_address or node.type in ("inc_statement", "dec_statement") else []
    )


def _is_sum(node: Node) -> bool:
    operator = node.child_by_field_name("operator")
    return node.type == "binary_expression" and source_of(operator) == "+"


def _unquote(node: Node) -> list[Piece] | None:
    """Go's escape sequences are a subset of Python's."""
    try:
        return _pieces(ast.literal_eval(source_of(node)), node)
    except (SyntaxError, ValueError):
        return None


def _pieces(text: str, node: Node) -> list[Piece]:
    line = line_of(node)
    return [Piece(character, line) for character in text]
