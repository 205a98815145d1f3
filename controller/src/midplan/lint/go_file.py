"""Parses one Go file, and finds what each name in it refers to."""

from collections import ChainMap
from typing import NamedTuple

import tree_sitter_go
from tree_sitter import Language, Node, Parser

GRPC = "google.golang.org/grpc"
MAX_DEPTH = 100
_FUNCTIONS = ("function_declaration", "method_declaration", "func_literal")
_SCOPES = {
    *(*_FUNCTIONS, "function_type", "block"),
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


class Write(NamedTuple):
    """A statement that declares or may change a variable."""

    statement: Node
    value: Node | None
    """What the variable gets, or the call whose first result it gets. None if that is not known."""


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
        self.source = text.encode()
        self.root = Parser(Language(tree_sitter_go.language())).parse(self.source).root_node
        self.nodes: list[Node] = []
        """Every named node, in the order of the file."""
        self.parents: dict[Node, Node] = {}
        self.functions: dict[Node, Node] = {}
        """The innermost function around each node, or else the root."""
        self._declarations: dict[Node, Node] = {}
        self._writes: dict[Node, list[Write]] = {}
        self._bind_names()
        self._imports = {_import(node) for node in self.nodes if node.type == "import_spec"}
        self.may_use_grpc = not self._imports or GRPC in text

    def quote(self, node: Node) -> str:
        """The start of a node's text, on one line."""
        end = min(node.end_byte, node.start_byte + 60)
        opening = " ".join(self.source[node.start_byte : end].decode(errors="ignore").split())
        return opening if end == node.end_byte else f"{opening}..."

    def writes(self, node: Node) -> list[Write]:
        """A variable's declaration, and then its changes. Empty if it is not declared here."""
        return self._writes.get(self._declarations.get(node, node), [])

    def only_value(self, node: Node) -> Node | None:
        """The value of a name that this file assigns once."""
        writes = self.writes(node)
        return writes[0].value if len(writes) == 1 else None

    def member(self, node: Node | None, package: str) -> str:
        """The name that `node` takes from the package with this path, if it takes one."""
        if node and node.type == "selector_expression":
            first, name = operands(node)[0], source_of(node.child_by_field_name("field"))
            prefix = source_of(first) if first.type == "identifier" else ""
        elif node and node.type == "identifier":
            first, name, prefix = node, source_of(node), "."
        else:
            return ""
        # A snippet has no imports, so its packages are taken to have their usual names.
        imports = self._imports or {(package.rpartition("/")[2], package)}
        return name if (prefix, package) in imports and not self.writes(first) else ""

    def calls(self, node: Node, package: str) -> str:
        """The function of that package that `node` calls, if it calls one."""
        return self.member(node.child_by_field_name("function"), package)

    def block_of(self, write: Write) -> Node:
        """What holds the statement. The statements that one block holds run in order."""
        block = self.parents[write.statement]
        if block.type == "parameter_list":
            body = operands(self.parents[block].child_by_field_name("body"))
            return body[0] if body else block
        while block.type in ("var_spec_list", "var_declaration"):
            block = self.parents[block]
        return block

    def _bind_names(self) -> None:
        package: dict[str, Node] = {}
        changes: list[tuple[Node, Write]] = []
        unbound: list[Node] = []
        # A declaration is visited a second time, after its value, which is when its name applies.
        stack = [(self.root, ChainMap(package), self.root, False)]
        while stack:
            node, scope, function, leaving = stack.pop()
            if leaving:
                changes += self._declare(node, scope)
                continue
            self.nodes.append(node)
            self.functions[node] = function
            if node.type in _FUNCTIONS:
                function = node
            if node.type in _SCOPES and len(scope.maps) < MAX_DEPTH:
                scope = scope.new_child()
            if node.type == "type_switch_statement":
                self._declare(node, scope)
            elif node.type in _DECLARATIONS:
                stack.append((node, scope, function, True))
            elif node.type == "identifier" and (declaration := scope.get(source_of(node))):
                self._declarations[node] = declaration
            elif node.type == "identifier":
                unbound.append(node)
            changes += _changes(node)
            for child in reversed(node.named_children):
                self.parents[child] = node
                stack.append((child, scope, function, False))
        # A name in the package's scope may be used above its declaration.
        for node in unbound:
            self._declarations[node] = package.get(source_of(node), node)
        for node, write in changes:
            if writes := self.writes(node):
                writes.append(write)

    def _declare(self, node: Node, scope: ChainMap[str, Node]) -> list[tuple[Node, Write]]:
        """Adds the declared names to the scope, and returns those that `:=` only assigns to."""
        names_field, values_field = _DECLARATIONS[node.type]
        names = [name for name in node.children_by_field_name(names_field) if name.is_named]
        if names and names[0].type == "expression_list":
            names = operands(names[0])
        values = operands(node.child_by_field_name(values_field))
        only_assigns = any(child.type == "=" for child in node.children) and not values
        assigned = []
        for name, write in _pair(node, names, values):
            if only_assigns or source_of(name) in scope.maps[0]:
                assigned.append((name, write))
            else:
                scope[source_of(name)] = self._declarations[name] = name
                self._writes[name] = [write]
        return assigned


def _pair(statement: Node, names: list[Node], values: list[Node]) -> list[tuple[Node, Write]]:
    return [
        (name, Write(statement, values[index] if index < len(values) else None))
        for index, name in enumerate(names)
    ]


def _changes(node: Node) -> list[tuple[Node, Write]]:
    """The variables that a statement assigns to, or whose address an expression takes."""
    takes_address = node.type == "unary_expression" and node.children[0].type == "&"
    if takes_address or node.type in ("inc_statement", "dec_statement"):
        pairs = _pair(node, operands(node), [])
    elif node.type == "assignment_statement":
        replaces = source_of(node.child_by_field_name("operator")) == "="
        values = operands(node.child_by_field_name("right")) if replaces else []
        pairs = _pair(node, operands(node.child_by_field_name("left")), values)
    else:
        return []
    changes = []
    for target, write in pairs:
        # To change a field or an element is to change the variable that holds it.
        while target.type in ("selector_expression", "index_expression"):
            target, write = operands(target)[0], Write(node, None)
        changes.append((target, write))
    return changes


def _import(spec: Node) -> tuple[str, str]:
    """The name that a file gives to a package, and that package's path."""
    path = source_of(spec.child_by_field_name("path"))[1:-1]
    return source_of(spec.child_by_field_name("name")) or path.rpartition("/")[2], path
