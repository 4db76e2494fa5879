"""Starting and ending kcert's own child processes: workers, the second judge and provers."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import IO

_TAIL_BYTES = 300


def command_serving(module: str, *arguments: str, flags: tuple[str, ...] = ()) -> list[str]:
    """The package's own folder goes last on the path, and the working folder not at all (-P)."""
    boot = f"import sys; sys.path.append(sys.argv.pop()); from {module} import serve; serve()"
    return [sys.executable, "-P", *flags, "-c", boot, *arguments, str(Path(__file__).parents[1])]


def kill_group(process: subprocess.Popen[bytes]) -> None:
    """The process and its children. It must have been started with `start_new_session`."""
    with suppress(OSError):
        if sys.platform == "win32":
            process.kill()
        else:
            os.killpg(process.pid, signal.SIGKILL)


def last_line(log: IO[bytes]) -> str:
    log.seek(max(0, log.seek(0, os.SEEK_END) - _TAIL_BYTES))
    return log.read().decode(errors="replace").strip().rpartition("\n")[2]
