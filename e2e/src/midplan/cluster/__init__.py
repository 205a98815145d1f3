"""The clusters that experiments run on. `local`, `kind` and `existing` implement `interface`."""

import sys

from midplan.base.errors import UsageError

# Both clusters need POSIX locks and signals, and would otherwise fail on an import.
if sys.platform == "win32":
    raise UsageError("Windows is not supported. Run midplan in WSL 2, where it works as on Linux")
