"""A Backup's worker. It answers `POST /SECONDS` after that many seconds."""

import os
import signal
import time

from web import serve


def back_up(request):
    print("backing up")
    time.sleep(int(request.path.removeprefix("/")))
    print("finished")
    return 200, "done"


signal.signal(signal.SIGTERM, lambda *_: os._exit(143))
serve(8080, back_up)
signal.pause()
