"""Makes SIGTERM act as Ctrl-C, so that a run that is told to stop undoes its faults first."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def sigterm_as_interrupt() -> Iterator[None]:
    """Only the first SIGTERM counts, because `timeout` and `make` deliver the signal twice."""

    def interrupt(number: int, frame: object) -> None:
        signal.signal(signal.SIGTERM, lambda number, frame: None)
        signal.raise_signal(signal.SIGINT)

    # A shell starts a background job with SIGINT ignored, and asyncio would not handle it then.
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    before = signal.signal(signal.SIGTERM, interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
