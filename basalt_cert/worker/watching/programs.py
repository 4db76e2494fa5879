"""Inside a program that runs under `kcert run --`: reports each of its calls to the judge."""

import atexit
import os
import socket
import sys
import threading
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO

from basalt_cert.user_files import imported_so_far
from basalt_cert.worker import protocol
from basalt_cert.worker.watching import hooks
from basalt_cert.worker.watching.calls import Report, Watcher, Watching


class _Line:
    """To the judge. A process that was forked opens its own."""

    def __init__(self) -> None:
        self._forget()
        os.register_at_fork(after_in_child=self._forget)

    def _forget(self) -> None:
        self._lock = threading.Lock()
        self._pipe: IO[bytes] | None = None

    def send(self, report: Report | protocol.ModelEnd) -> None:
        with self._lock, suppress(OSError):  # If the judge has gone, the program still goes on.
            if not self._pipe:
                line = socket.socket(socket.AF_UNIX)
                line.connect(os.environ["KCERT_WATCH"])
                self._pipe = line.makefile("wb")
            protocol.send(self._pipe, report)


def watch() -> None:
    line = _Line()
    watcher = Watcher(line.send, is_aside=os.environ.get("RANK", "0") != "0")
    os.register_at_fork(after_in_child=lambda: setattr(watcher, "is_aside", True))
    installed = ExitStack()
    hooks.install(watcher, installed)
    Watching(watcher).__enter__()  # for as long as the process lives

    def say_goodbye() -> None:
        watcher.is_on = False
        script = getattr(sys.modules["__main__"].__loader__, "path", None)  # Its __file__ is gone by now.
        found = imported_so_far(Path(script) if script and watcher.calls else None)
        line.send(protocol.ModelEnd(found, past_limit=watcher.past_limit))
        installed.close()

    atexit.register(say_goodbye)
