"""The entry point of `midplan`. It lists the commands, and turns errors into exit statuses."""

import io
import logging
import os
import sys
from typing import Annotated

import typer

from midplan.base.errors import MidplanError, UsageError
from midplan.base.signals import sigterm_as_interrupt
from midplan.base.variables import refuse_unknown
from midplan.cli import clusters, experiments, lint, soak, sweep, targets

app = typer.Typer(
    help="Kill a Kubernetes controller's worker pod mid-call, and see whether it recovers.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    experiments.demo,
    experiments.run,
    experiments.matrix,
    sweep.sweep,
    experiments.report,
    targets.init,
    targets.schema,
    soak.soak,
    lint.lint,
    clusters.up,
    clusters.down,
    clusters.manifests,
):
    app.command()(command)
app.command("list")(experiments.list_all)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        typer.echo(f"midplan {version('midplan')}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    from midplan.base.logs import configure_logs

    configure_logs(logging.WARNING)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # A terminal may lack the signs of the verdicts.
        sys.stdout.reconfigure(errors="replace")
    try:
        refuse_unknown(os.environ)
        with sigterm_as_interrupt():
            app()
    except MidplanError as error:
        print(f"midplan: {error}", file=sys.stderr)
        # 1 is kept for a failed verdict. A busy or broken cluster proves nothing.
        sys.exit(2 if isinstance(error, UsageError) else 3)
