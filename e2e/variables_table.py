"""Prints the table of variables in docs/toggles.md. A test checks that the page has it."""

from midplan.base.durations import format_duration
from midplan.base.variables import PREFIX
from midplan.controller.settings import ControllerSettings
from midplan.testbed.settings import TestbedSettings


def shown(name: str, default: object) -> str:
    if default in (None, ""):
        return "unset"
    if isinstance(default, float):
        return f"`{default:g}`" if name == "time_scale" else f"`{format_duration(default)}`"
    return f"`{str(default).lower()}`"


print("| Variable | Read by | Default | Meaning |\n|---|---|---|---|")
for reader, settings in ("testbed", TestbedSettings), ("controller", ControllerSettings):
    for name, field in settings.model_fields.items():
        cells = f"`{PREFIX}{name.upper()}`", reader, shown(name, field.default), field.description
        print("| {} | {} | {} | {} |".format(*cells))
