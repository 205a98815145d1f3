"""Checks the requests that become tofu's arguments, and fits outputs into a reply."""

import re
from collections.abc import Sequence

from midplan.proto.v1 import runner_pb2 as pb
from midplan.runner import exact_json
from midplan.runner.failures import bad_input

# A workspace and a lock ID are arguments by themselves, so neither may look like a flag.
_WORKSPACE = re.compile(r"(\w[\w.-]{0,199})?", re.ASCII)
_LOCK_ID = re.compile(r"(?!-)[!-~]{1,200}")
_IDENTIFIER = re.compile(r"[A-Za-z_][\w-]*", re.ASCII)
# Linux allows 128 KiB for one argument or environment variable.
_ARGUMENT_BYTES = 100 * 1024
_LOCK_TIMEOUT_SECONDS = 86_400
# A client drops a reply of over 4 MiB, and cannot then tell what became of the call.
_OUTPUT_BYTES = 3 << 20


def check_init(request: pb.InitRequest) -> None:
    if not _WORKSPACE.fullmatch(request.workspace):
        raise bad_input(
            f"{request.workspace[:200]!r} is not a workspace name. "
            "Use up to 200 letters, digits and any of _.- and start with a letter or digit"
        )
    for variable in request.variables:
        try:
            exact_json.loads(variable.json_value)
        except (ValueError, RecursionError):
            raise bad_input(
                f"the value of variable {variable.name[:200]!r} is not JSON. "
                "Put text in double quotes"
            ) from None
    for setting in request.backend_settings:
        if not _IDENTIFIER.fullmatch(setting.name):
            raise bad_input(
                f"{setting.name[:200]!r} is not the name of a back-end setting. "
                "Use one of the back end's arguments, such as bucket"
            )
    settings = [f"{setting.name}={setting.value}" for setting in request.backend_settings]
    _check_arguments("the back-end settings", settings)
    _check_arguments("the paths of the tfvars files", request.var_files)


def check_plan(request: pb.PlanRequest) -> None:
    if not request.run_id:
        raise bad_input("a Plan needs a run ID, by which Apply can name it")
    if not 0 <= request.lock_timeout_seconds <= _LOCK_TIMEOUT_SECONDS:
        raise bad_input("the lock timeout is out of range. Give one from 0s to 24h")
    _check_arguments("the targets", request.targets)


def check_force_unlock(request: pb.ForceUnlockRequest) -> None:
    if not _LOCK_ID.fullmatch(request.lock_id):
        raise bad_input(f"{request.lock_id[:200]!r} is not a lock ID. Use the lock's own")


def _check_arguments(what: str, arguments: Sequence[str]) -> None:
    if any("\0" in argument for argument in arguments):
        raise bad_input(f"{what} contain a NUL character. Remove it")
    if sum(len(argument.encode()) for argument in arguments) > _ARGUMENT_BYTES:
        raise bad_input(f"{what} take more than 100 KiB. Use fewer or shorter ones")


def select_outputs(
    outputs: Sequence[pb.Output], request: pb.PlanRequest | pb.ApplyRequest
) -> list[pb.Output]:
    """Returns every output's name, and the values that the request selects and a reply can hold."""
    names = set(request.output_selection.names)
    reply = {output.name: pb.Output(name=output.name, size=output.size) for output in outputs}
    room = _OUTPUT_BYTES
    for output in sorted(outputs, key=lambda output: output.size):
        if names and output.name not in names:
            continue
        room -= output.size
        if room >= 0:
            reply[output.name].json_value = output.json_value
        else:
            reply[output.name].too_large = True
    return list(reply.values())
