"""Times a `kcert` command from start to exit, with the memory of all its processes. Linux only."""

import os
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Cost:
    status: int
    seconds: float
    mebibytes: int


def _resident_kibibytes(pid: int) -> int:
    """Of a process and its descendants, with shared pages counted once."""
    with suppress(OSError, IndexError):
        children = " ".join(path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/children")).split()
        own = Path(f"/proc/{pid}/smaps_rollup").read_text().partition("Pss:")[2].split()[0]
        return int(own) + sum(_resident_kibibytes(int(child)) for child in children)
    return 0


def kcert(*args: object, home: Path, code: Path | None = None) -> Cost:
    """`code` is the checkout to run."""
    command, started, peak = [sys.executable, "-m", "basalt_cert", *map(str, args)], time.monotonic(), 0
    variables = os.environ | {"KCERT_HOME": str(home), "XDG_CACHE_HOME": str(home / "xdg")}
    with subprocess.Popen(
        command, cwd=code, env=variables, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as process:
        while process.returncode is None:
            with suppress(subprocess.TimeoutExpired):
                process.wait(0.25)
            peak = max(peak, _resident_kibibytes(process.pid))
    return Cost(process.returncode, time.monotonic() - started, peak >> 10)


def show(name: str, cost: Cost) -> None:
    print(f"{name:44}{cost.seconds:8.2f} s{cost.mebibytes:7,} MiB   exit {cost.status}", flush=True)
