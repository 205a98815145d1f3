"""Text from a ConfigMap or Secret takes the type that the module declares."""

import json

from midplan.proto.v1 import runner_pb2 as pb

# Each case is a variable's type, its text, and the value that the module must see.
CASES = [
    ("list(string)", '["a", "b"]', ["a", "b"]),
    ("list(string)", '\ufeff[\r\n  "${a}"\r\n]\r\n', ["${a}"]),
    ("set(number)", "# ports\n[443, 80,] # sorted by tofu", [80, 443]),
    ("map(string)", '{\n  a = "$${b}"\n  "c d" = 1\n}', {"a": "${b}", "c d": "1"}),
    ("object({ a = bool, b = optional(number, 2) })", '{"a": true}', {"a": True, "b": 2}),
    ("list(string)", "null", None),
    ("number", "3", 3),
    ("number", "10000000000000000000001\n", 10000000000000000000001),
    ("bool", "True\n", True),
    ("string", '["a", "b"]', '["a", "b"]'),
    ("string", "3\n", "3\n"),
    ("any", '{"a": 1}', '{"a": 1}'),
    (None, "[1]", "[1]"),
]


def variable(name: str, text: str, *, secret: bool = False) -> pb.Variable:
    return pb.Variable(name=name, json_value=json.dumps(text), secret=secret)


async def test_text_takes_the_declared_type(runner):
    module, variables = "", []
    for index, (kind, text, _) in enumerate(CASES):
        declaration = f"type = {kind}" if kind else ""
        module += f'variable "v{index}" {{ {declaration} }}\n'
        variables.append(variable(f"v{index}", text))
    module += f'output "all" {{ value = [{", ".join(f"var.{v.name}" for v in variables)}] }}'
    await runner.prepare(module, variables=[*variables, variable("undeclared", "[")])
    await runner.plan()
    (output,) = (await runner.apply(want_outputs=True)).outputs
    assert json.loads(output.json_value) == [expected for _, _, expected in CASES]


async def test_a_typed_secret_is_redacted_and_reaches_no_provisioner(runner, tmp_path):
    module = f"""
    variable "db" {{ type = object({{ password = string }}) }}
    resource "terraform_data" "a" {{
      input = var.db.password
      provisioner "local-exec" {{ command = "(env; cat /proc/$PPID/cmdline) >{tmp_path}/seen" }}
    }}"""
    await runner.prepare(module, variables=[variable("db", '{ password = "hunter" }', secret=True)])
    assert 'input  = "[redacted]"' in (await runner.plan(describe=True)).readable
    await runner.apply()
    seen = (tmp_path / "seen").read_text()
    assert "-var-file" in seen
    assert "hunter" not in seen + runner.stderr


async def test_text_that_is_no_constant_is_refused_without_being_quoted(runner):
    module = 'variable "a" { type = list(string) }\nvariable "b" { default = "" }'
    for text in '["hunter"', "[hunter]", '[]\nb = "hunter"':
        call = runner.prepare(module, variables=[variable("a", text, secret=True)])
        failure = await runner.failure(call, "BAD_INPUT", "INVALID_ARGUMENT")
        assert "variable 'a' has the type list" in failure.message
        assert "hunter" not in failure.message + runner.stderr
