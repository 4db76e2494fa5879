"""Runs a model in KernelBench's convention, and reports its calls."""

import queue
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path

import torch
from torch.utils._pytree import tree_map_only

from basalt_cert.devices.model import Device
from basalt_cert.errors import describe
from basalt_cert.ops.model_files import blaming, built, inputs_of, require_convention
from basalt_cert.privacy import printable_everywhere
from basalt_cert.processes import importing
from basalt_cert.stacks.torch.stack import TorchMemory
from basalt_cert.user_files import dependencies, run_file
from basalt_cert.worker.executor import is_out_of_memory
from basalt_cert.worker.protocol import ModelEnd
from basalt_cert.worker.watching import hooks
from basalt_cert.worker.watching.calls import Report, Watcher, Watching
from basalt_cert.worker.watching.evidence import tensors_in


def calls_of(path: Path, device: Device) -> Iterator[Report | ModelEnd]:
    """The model runs in a thread that waits for each report to be taken, so that they do not pile up."""
    reports = queue.Queue[Report | ModelEnd | BaseException](1)

    def run() -> None:
        try:
            reports.put(_run(path, device, reports.put))
        except BaseException as error:
            problem = f"it ran out of memory ({describe(error.__cause__ or error)})"
            reports.put(ModelEnd(problem=printable_everywhere(problem)) if is_out_of_memory(error) else error)

    threading.Thread(target=run, daemon=True).start()
    while not isinstance(report := reports.get(), ModelEnd | BaseException):
        yield report
    if isinstance(report, BaseException):
        raise report
    yield report


def _run(path: Path, device: Device, report: Callable[[Report], None]) -> ModelEnd:
    watcher = Watcher(report, is_on=False)  # Making the model and its inputs is not what is judged.
    with ExitStack() as installed:
        hooks.install(watcher, installed)
        with importing():
            place, file = TorchMemory(device).device, run_file(path)
        require_convention(file)
        model, inputs = built(file), inputs_of(file)
        with blaming(file, "Model"), torch.no_grad():
            model, inputs = model.to(place), tree_map_only(torch.Tensor, lambda x: x.to(place), inputs)
            hooks.name_modules(watcher, model)
            watcher.provenance.note(tensors_in([inputs, *model.parameters(), *model.buffers()]))
            watcher.is_on = True
            with Watching(watcher):
                model(*inputs)
            watcher.is_on = False
    return ModelEnd(dependencies(file, "torch"), past_limit=watcher.past_limit)
