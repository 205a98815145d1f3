"""The `midplan-controller` program."""

import argparse
from collections.abc import Sequence

from midplan.base.variables import PREFIX
from midplan.controller.settings import ControllerSettings
from midplan.controller.wiring import serve
from midplan.runtime import run


def read_settings(arguments: Sequence[str] | None = None) -> ControllerSettings:
    parser = argparse.ArgumentParser(
        "midplan-controller", description="Reconciles Terraform objects.", allow_abbrev=False
    )
    for name, field in ControllerSettings.model_fields.items():
        switch = field.annotation in (bool, bool | None)
        parser.add_argument(
            f"--{name.replace('_', '-')}",
            nargs="?" if switch else None,
            const="true" if switch else None,
            metavar="BOOL" if switch else "VALUE",
            help=f"{field.description} [{PREFIX}{name.upper()}]",
        )
    return ControllerSettings.load(**vars(parser.parse_args(arguments)))


def main() -> None:
    run(lambda: serve(read_settings()))
