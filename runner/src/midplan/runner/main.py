"""The `midplan-runner` program. Every reconcile waits for it to start, so it imports little."""

import gc
import os
import signal
import sys

from midplan.base.errors import MidplanError, UsageError
from midplan.runner.settings import Settings, read_settings


def main() -> None:
    # PID 1 ignores a signal that has no handler, and the real handlers are set after the imports.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: os._exit(0))
    try:
        _run(read_settings(sys.argv[1:], os.environ))
    except MidplanError as error:
        print(f"midplan-runner: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)


def _run(settings: Settings) -> None:
    # gRPC reads this on import. Its fork handlers can crash a child that only means to exec.
    os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"
    # structlog imports rich if it can, for a renderer that is not used here. That is a quarter of
    # the time to start, and None makes the import fail at once.
    sys.modules["rich"] = None  # type: ignore[assignment]
    gc.disable()  # Importing makes many objects and no garbage, so collecting only wastes time.

    import asyncio

    from midplan.base.logs import configure_logs
    from midplan.runner.server import serve

    gc.freeze()
    gc.enable()
    configure_logs()
    sys.exit(asyncio.run(serve(settings)))
