"""The way in: read a proof file's `kind`, and run that kind's prover in a process of its own."""

import os
import subprocess
import tempfile
import time
from pathlib import Path

import msgspec
from msgspec.structs import replace

from basalt_cert.errors import InputError
from basalt_cert.processes import command_serving, kill_group, last_line
from basalt_cert.proofs.kinds import prover, read_kind
from basalt_cert.proofs.model import Finding, Proof
from basalt_cert.proofs.serve import Answer

DEFAULT_SECONDS = 120.0
DEFAULT_MEMORY_MIB = 2048

_GRACE_SECONDS = 2.0  # A prover that watches the clock gets this long to say how far it came.


def check_file(path: Path) -> None:
    """Raise InputError unless `path` is a well-formed proof file. Nothing is compiled or run."""
    prover(read_kind(path)[0], path).check(path)


def prove_file(path: Path, seconds: float = DEFAULT_SECONDS, memory_mib: int = DEFAULT_MEMORY_MIB) -> Proof:
    """The file's verdict. A bad file raises InputError; a limit or a crash gives `unknown`."""
    kind, digest = read_kind(path)
    started = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="kcert-") as folder:
        answer = _ask(path, seconds, memory_mib, Path(folder))
    if isinstance(answer, Finding):
        answer = Proof(file="", kind=kind, verdict="unknown", summary=answer.message, findings=(answer,))
    return replace(
        answer,
        file=str(path),
        sources={path.name: digest} | answer.sources,
        seconds=round(time.monotonic() - started, 2),
    )


def _ask(path: Path, seconds: float, memory_mib: int, folder: Path) -> Proof | Finding:
    """The prover's answer, or why there is none."""
    answer_file, log_file = folder / "answer", folder / "log"
    command = command_serving(
        "basalt_cert.proofs.serve", str(path), str(seconds), str(answer_file), flags=("-B",)
    )
    with (
        log_file.open("wb") as log,
        # In a process group of its own, so that Ctrl-C reaches kcert alone and we can kill its children too.
        subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            env=os.environ | {"PYTHONHASHSEED": "0"},
            start_new_session=True,
        ) as process,
    ):
        try:
            if limit := _wait(process, seconds, memory_mib):
                return limit
        finally:
            kill_group(process)
    try:
        answer = msgspec.json.decode(answer_file.read_bytes(), type=Answer)
    except (OSError, msgspec.DecodeError):
        return _crash(process.returncode, log_file)
    if answer.bad_input:
        raise InputError(answer.bad_input)
    return answer.proof or Finding(kind="memory_limit", message="The prover ran out of memory.")


def _wait(process: subprocess.Popen[bytes], seconds: float, memory_mib: int) -> Finding | None:
    deadline = time.monotonic() + seconds + _GRACE_SECONDS
    while process.poll() is None:
        if time.monotonic() > deadline:
            return Finding(kind="time_limit", message=f"No answer within the time limit of {seconds:g} s.")
        if _resident_mib(process.pid) > memory_mib:
            message = f"No answer within the memory limit of {memory_mib} MiB."
            return Finding(kind="memory_limit", message=message)
        time.sleep(0.02)
    return None


def _resident_mib(pid: int) -> int:
    """Zero where there is no /proc. A cap on address space would not do: libraries reserve far more."""
    try:
        pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
    except (OSError, IndexError):
        return 0
    return pages * os.sysconf("SC_PAGE_SIZE") >> 20


def _crash(status: int, log_file: Path) -> Finding:
    with log_file.open("rb") as log:
        last_words = last_line(log)
    how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
    detail = f" Its last output: {last_words}" if last_words else ""
    return Finding(kind="crash", message=f"The prover {how} and gave no answer.{detail}")
