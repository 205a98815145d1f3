"""An idle stand-in for a mesh's proxy. Its container's name sorts before the one that matters."""

import os
import signal

signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
signal.pause()
