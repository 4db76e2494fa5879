"""Runs a Python program as it is, and judges the PyTorch calls of each of its processes."""

import os
import selectors
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Generator, Sequence
from contextlib import closing, suppress
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import msgspec
from msgspec.structs import replace
from threadpoolctl import threadpool_limits

from basalt_cert.certificate.model import ModelRun, StackRecord
from basalt_cert.devices.host import host_device
from basalt_cert.devices.model import Device
from basalt_cert.devices.profiles import arithmetic_variables, cited_declarations
from basalt_cert.errors import InputError
from basalt_cert.files import text_digest
from basalt_cert.ops.users import definitions_in
from basalt_cert.privacy import scrub, scrubbed
from basalt_cert.processes import tune_allocator
from basalt_cert.runs.models import ModelJudge
from basalt_cert.runs.settings import Progress
from basalt_cert.stacks.libraries import libraries
from basalt_cert.trials.recorded import Recorded, Share, Weights
from basalt_cert.worker import protocol
from basalt_cert.worker.protocol import ModelEnd

_PACKAGE = Path(__file__).parents[1]
_STARTUP = _PACKAGE / "worker" / "watching" / "startup"
_GRACE_SECONDS = 10


def require_runnable(command: Sequence[str]) -> None:
    if not shutil.which(command[0]):
        hint = f"; write -- python {command[0]}" if command[0].endswith(".py") else ""
        raise InputError(f"{command[0]}: there is no such command{hint}")
    if not find_spec("torch"):
        raise InputError("judging a program needs PyTorch where kcert runs: pip install torch")
    if problem := libraries()["torch"].why_too_old():
        raise InputError(problem)


def name_of(command: Sequence[str]) -> str:
    """That of its script or its module."""
    scripts = [Path(word).name for word in command if word.endswith(".py")]
    modules = [command[place + 1] for place, word in enumerate(command[:-1]) if word == "-m"]
    return [*scripts, *modules, Path(command[0]).name][0]


def judge_program(
    command: Sequence[str],
    devices: Sequence[Device],
    seed: int,
    ops_files: Sequence[str],
    progress: Progress,
    is_quiet: bool,
) -> ModelRun:
    """With `is_quiet`, its output goes to standard error. After Ctrl-C, what was judged is returned."""
    tune_allocator()
    # Judge and program take turns, so the idle threads of neither may spin.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    judge = ModelJudge(name_of(command), host_device(), seed, (), definitions_in(ops_files))
    _move(judge, host_device())
    ends, task, problem = list[ModelEnd](), f"program {judge.name}", ""
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address := str(Path(folder, "calls")))
        listener.listen(128)
        program = subprocess.Popen(
            command, env=_environment(address), stdout=sys.stderr if is_quiet else None
        )
        try:
            with closing(_reports(listener, program)) as reports, threadpool_limits(1, "blas"):
                for count, report in enumerate(reports):
                    if isinstance(report, ModelEnd):
                        ends.append(report)
                        continue
                    if isinstance(report, Recorded) and report.device != "cpu" == judge.device.id:
                        _move(judge, _device_named(report.device, devices))
                    judge.take(report)
                    if count % 64 == 0:
                        progress(task, judge.progress, 0, 1)
            problem = _problem(program.wait())
        except KeyboardInterrupt:
            problem = "it was interrupted"
        finally:
            _stop(program)
    progress(task, judge.progress, 1, 1)
    model = judge.result(
        _record(judge.name, ends), ModelEnd(None, problem, sum(end.past_limit for end in ends))
    )
    if not (model.calls or model.problem):
        model = replace(model, problem="it made no PyTorch call that kcert could see")
    # Its arguments may hold a prompt or a secret.
    return replace(model, command=scrub(" ".join(dict.fromkeys([Path(command[0]).name, judge.name]))))


def _move(judge: ModelJudge, device: Device) -> None:
    judge.device, judge.declarations = (
        device,
        cited_declarations(device, "torch", {"torch": version("torch")}),
    )


def _device_named(name: str, devices: Sequence[Device]) -> Device:
    for device in devices:
        if device.framework_name("torch") in (name, f"{name}:0"):
            return device
    return Device(id=f"torch-{name}", name=name)


def _environment(address: str) -> dict[str, str]:
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(_STARTUP), os.environ.get("PYTHONPATH")])),
        "KCERT_WATCH": address,
        "KCERT_WATCH_PATH": os.pathsep.join([str(_PACKAGE.parent), *filter(None, sys.path)]),
    }


def _reports(
    listener: socket.socket, program: "subprocess.Popen[bytes]"
) -> Generator[Recorded | Share | Weights | ModelEnd, None, None]:
    """Until the program has ended, and all that it sent has been read."""
    decoder = msgspec.msgpack.Decoder(Recorded | Share | Weights | ModelEnd)
    with selectors.DefaultSelector() as lines:
        lines.register(listener, selectors.EVENT_READ)
        while True:
            has_ended, ready = program.poll() is not None, lines.select(0.1)
            if has_ended and not ready:
                return
            for key, _ in ready:
                if key.fileobj is listener:
                    line = listener.accept()[0]
                    lines.register(line, selectors.EVENT_READ, _Whole(line))
                    continue
                try:
                    yield protocol.receive(key.data, decoder)
                except (EOFError, OSError, msgspec.DecodeError):  # It has ended, perhaps in mid-sentence.
                    lines.unregister(key.fileobj)
                    key.data.line.close()


class _Whole:
    """Reads exactly what is asked for. A buffer would hide from the selector what is still to be read."""

    def __init__(self, line: socket.socket) -> None:
        self.line = line

    def read(self, count: int) -> bytearray:
        data, filled = bytearray(count), 0
        while filled < count and (more := self.line.recv_into(memoryview(data)[filled:])):
            filled += more
        return data if filled == count else data[:filled]


def _problem(status: int) -> str:
    if status < 0:
        return f"it was stopped by {signal.Signals(-status).name}"
    return f"it ended with exit status {status}" if status else ""


def _stop(program: "subprocess.Popen[bytes]") -> None:
    program.terminate()
    with suppress(subprocess.TimeoutExpired):
        program.wait(_GRACE_SECONDS)
    program.kill()


def _record(name: str, ends: Sequence[ModelEnd]) -> StackRecord:
    found = [end.dependencies for end in ends if end.dependencies]
    modules = dict(sorted(pair for each in found for pair in each.modules.items()))
    variables = {key: value for each in found for key, value in each.variables.items()}
    record = StackRecord(
        name=name,
        origin="user",
        maker="the user",
        digest=text_digest(repr(modules)) if modules else "",
        versions=dict(sorted(pair for each in found for pair in each.packages.items())),
        modules=modules,
        variables=variables | arithmetic_variables(),
    )
    return scrubbed(record)
