"""Which changes to a source void an approval."""

import pytest

from midplan.proto.v1.runner_pb2 import InitRequest
from midplan.runner.module_digest import module_digest

SOURCE = {
    "app/main.tf": """module "m" { source = "../modules/m" }
        locals { a = file("${path.module}/../envs/${var.env}.json"), b = [for x in y : x...] }""",
    "app/object.yaml": "spec:\n  interval: 1m\n",
    "app/.terraform/modules/remote/main.tf": "",
    "app/.terraform.lock.hcl": 'provider "a" {\n  version = "1.0"\n  hashes = ["h1:x"]\n}',
    "modules/m/main.tf": 'command = "sh ../../scripts/run.sh"',
    "modules/unused/main.tf": "",
    "scripts/run.sh": "",
    "envs/prod.json": "",
    "prod.tfvars": "",
    "linked.txt": "",
}


def digest(folder, changes):
    for name, text in (SOURCE | changes).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    (folder / "app/link").symlink_to("../linked.txt")
    return module_digest(folder, InitRequest(path="app", var_files=["/prod.tfvars"]))


@pytest.mark.parametrize(
    ("name", "text", "counts"),
    [
        ("clusters/object.yaml", "anything", False),
        ("modules/unused/main.tf", "# edited", False),
        ("scripts/other.sh", "", False),
        ("app/object.yaml", 'spec:\n  approvePlan: "plan-0a1b"  # ok\r\n  interval: 1m\n', False),
        ("app/.terraform/terraform.tfstate", "{}", False),
        ("app/.terraform/modules/remote/.git/index", "", False),
        ("app/.terraform.lock.hcl", SOURCE["app/.terraform.lock.hcl"].replace(":x", ":y"), False),
        ("app/.terraform.lock.hcl", SOURCE["app/.terraform.lock.hcl"].replace("1.0", "2.0"), True),
        ("app/object.yaml", "spec:\n  interval: 2m\n", True),
        ("app/new.sh", "", True),
        pytest.param("app/long.tf", f"# ../{'a' * 300}", True, id="a path that is too long"),
        ("app/.terraform/modules/remote/main.tf", "# moved", True),
        ("modules/m/variables.tf", "", True),
        ("scripts/run.sh", "rm -r", True),
        ("envs/prod.json", "{}", True),
        ("prod.tfvars", "a = 1", True),
        ("linked.txt", "edited", True),
    ],
)
def test_only_what_the_module_uses_counts(tmp_path, name, text, counts):
    assert (digest(tmp_path / "a", {}) != digest(tmp_path / "b", {name: text})) == counts
