"""Times a command from start to exit, with the memory of all its processes. Linux only."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Cost:
    status: int
    output: str
    seconds: float
    cpu_seconds: float
    mebibytes: int

    @property
    def figures(self) -> tuple[float, float, int]:
        return self.seconds, self.cpu_seconds, self.mebibytes


def _resident_kibibytes(pid: int) -> int:
    """Of a process and its descendants, with shared pages counted once."""
    with suppress(OSError, IndexError):
        children = " ".join(path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/children")).split()
        own = Path(f"/proc/{pid}/smaps_rollup").read_text().partition("Pss:")[2].split()[0]
        return int(own) + sum(_resident_kibibytes(int(child)) for child in children)
    return 0


def timed(command: Sequence[object], folder: Path | None = None, **variables: str) -> Cost:
    started, cpu_before, peak = time.monotonic(), sum(os.times()[2:4]), 0
    with tempfile.TemporaryFile("w+") as output:
        streams = {"stdout": output, "stderr": subprocess.DEVNULL}
        with subprocess.Popen(
            list(map(str, command)), cwd=folder, env=os.environ | variables, **streams
        ) as process:
            while process.returncode is None:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(0.25)
                peak = max(peak, _resident_kibibytes(process.pid))
        seconds, cpu_seconds = time.monotonic() - started, sum(os.times()[2:4]) - cpu_before
        output.seek(0)
        return Cost(process.returncode, output.read(), seconds, cpu_seconds, peak >> 10)


def kcert(*args: object, home: Path, code: Path | None = None) -> Cost:
    """`code` is the checkout to run."""
    command = [sys.executable, "-m", "basalt_cert", *args]
    path = {"PYTHONPATH": str(code)} if code else {}  # so that its workers run that code too
    return timed(command, code, **path, KCERT_HOME=str(home), XDG_CACHE_HOME=str(home / "xdg"))


def show(name: str, cost: Cost) -> None:
    print(f"{name:44}{cost.seconds:8.2f} s{cost.mebibytes:7,} MiB   exit {cost.status}", flush=True)
