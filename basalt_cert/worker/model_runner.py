"""Runs a user's model, and reports each op call with the inputs that it really received."""

import queue
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from basalt_cert.devices.model import Device
from basalt_cert.errors import describe
from basalt_cert.numerics.bounded.aten.calls import dtype_name
from basalt_cert.numerics.bounded.aten.shadow import is_view, to_array
from basalt_cert.numerics.formats import FORMATS, Array, wide
from basalt_cert.numerics.freivalds.arrays import torchs_precision
from basalt_cert.ops.model_files import blaming, built, inputs_of, require_convention
from basalt_cert.privacy import printable_everywhere
from basalt_cert.processes import importing
from basalt_cert.stacks.torch.stack import TorchMemory
from basalt_cert.user_files import dependencies, run_file
from basalt_cert.worker.executor import is_out_of_memory
from basalt_cert.worker.model_samples import MOST_ELEMENTS, sampled
from basalt_cert.worker.protocol import ModelEnd, OpCall, Packed

_NOT_WORK = ("_local_scalar_dense", "resize_", "set_", "record_stream", "is_same_size")
_NAMED = (torch.dtype, torch.layout, torch.memory_format)


def calls_of(path: Path, device: Device) -> Iterator[OpCall | ModelEnd]:
    """The model runs in a thread that waits for each report to be taken, so that they do not pile up."""
    reports = queue.Queue[OpCall | ModelEnd | BaseException](1)

    def run() -> None:
        try:
            reports.put(_run(path, device, reports.put))
        except BaseException as error:
            problem = f"it ran out of memory ({describe(error.__cause__ or error)})"
            reports.put(ModelEnd(problem=printable_everywhere(problem)) if is_out_of_memory(error) else error)

    threading.Thread(target=run, daemon=True).start()
    while isinstance(report := reports.get(), OpCall):
        yield report
    if isinstance(report, BaseException):
        raise report
    yield report


def _run(path: Path, device: Device, report: Callable[[OpCall], None]) -> ModelEnd:
    with importing():
        place, file = TorchMemory(device).device, run_file(path)
    require_convention(file)
    model, inputs = built(file), inputs_of(file)
    with blaming(file, "Model"), torch.no_grad(), ExitStack() as hooks:
        model, inputs = model.to(place), tree_map_only(torch.Tensor, lambda x: x.to(place), inputs)
        names, inside = {module: name for name, module in model.named_modules()}, [""]
        hooks.enter_context(
            register_module_forward_pre_hook(lambda m, _: inside.append(names.get(m, inside[-1])))
        )
        hooks.enter_context(register_module_forward_hook(lambda *_: inside.__delitem__(-1), always_call=True))
        with Recording(report, inside):
            model(*inputs)
    return ModelEnd(dependencies(file, "torch"))


def _tensors(tree: Any) -> list[Any]:
    return [leaf for leaf in tree_leaves(tree) if torch.is_tensor(leaf)]


def _is_work(op: Any, inputs: list[Any]) -> bool:
    """Not a view, and not an allocation."""
    name = op.__name__.partition(".")[0]
    allocates = not inputs or name.endswith("_like") or name.startswith("new_")
    return not (allocates or name in _NOT_WORK or (isinstance(op, torch._ops.OpOverload) and is_view(op)))


def _obstacle(op: Any, tensors: list[Any]) -> str:
    if not isinstance(op, torch._ops.OpOverload) or op.namespace != "aten":
        return "it is not one of ATen's ops"
    is_plain = all(
        type(x) in (torch.Tensor, torch.nn.Parameter)
        and x.layout == torch.strided
        and not (x.is_meta or x.is_nested or x.is_quantized or x.is_complex())
        for x in tensors
    )
    return "" if is_plain else "it works on tensors that are not dense arrays of real numbers"


def _dtype(tensors: list[Any]) -> str:
    """The narrowest floating-point dtype that it meets."""
    names = [dtype_name(each.dtype) for each in tensors]
    return min((name for name in names if name in FORMATS), key=lambda n: FORMATS[n].bits, default=names[0])


class Recording(TorchDispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True

    def __init__(self, report: Callable[[OpCall], None], modules: list[str]) -> None:
        super().__init__()
        self._report, self._modules = report, modules

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise PyTorch imports its compiler, which takes seconds.

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), options: Any = None) -> Any:
        options = options or {}
        if not _is_work(op, inputs := _tensors((args, options))):
            return op(*args, **options)
        obstacle, given = _obstacle(op, inputs), None
        if not obstacle:  # Through NumPy, so that no op under test has a hand in the evidence.
            keep = (lambda x: to_array(x).copy()) if op._schema.is_mutable else to_array
            given = tree_map_only(torch.Tensor, keep, (args, options))
        result = op(*args, **options)
        known = {
            "op": str(op),
            "module": printable_everywhere(self._modules[-1]),
            "dtype": _dtype(inputs + _tensors(result)),
            "shapes": tuple(() if x.is_nested else tuple(x.shape) for x in inputs),
        }
        obstacle = obstacle or _obstacle(op, _tensors(result))
        found = _evidence(op, given, result, torchs_precision(inputs[0])) if given and not obstacle else {}
        self._report(OpCall(**known, **found or {"obstacle": obstacle}))  # type: ignore[arg-type]
        return result


def _ranked(axis: int, largest: bool, values: Any, indices: Any) -> list[Any]:
    """The results of an unsorted topk, whose order is up to the kernel, as those of a sorted one."""
    order = np.flip(np.argsort(wide(values), axis), axis if largest else ())
    return [np.take_along_axis(each, order, axis) for each in (values, indices)]


def _evidence(op: Any, given: Any, result: Any, precision: str) -> dict[str, Any]:
    whole = [to_array(leaf) if torch.is_tensor(leaf) else None for leaf in tree_leaves(result)]
    if op is torch.ops.aten.topk.default and given[0][4:] == (False,) and result[0].ndim:
        given, whole = (given[0][:4], given[1]), _ranked(*given[0][2:4], *whole)
    # Tensors that are given by name, such as a mask, are cut with the rest.
    named = [name for name, value in given[1].items() if isinstance(value, np.ndarray)]
    cut, results = sampled(op, [*given[0], *map(given[1].get, named)], whole)
    count = len(cut) - len(named)
    args, options = cut[:count], given[1] | dict(zip(named, cut[count:], strict=True))
    arrays: list[Array] = []

    def spelled(arg: Any) -> Any:
        if isinstance(arg, np.ndarray):
            arrays.append(arg)
            return {"array": len(arrays) - 1}
        if isinstance(arg, _NAMED):
            return {"torch": dtype_name(arg)}
        return "cpu" if isinstance(arg, torch.device) else arg if isinstance(arg, int | float | str) else None

    args, options = tree_map(spelled, (args, options))
    if max(each.size for each in (*arrays, *results) if each is not None) > MOST_ELEMENTS:
        return {
            "obstacle": f"it is larger than the limit of {MOST_ELEMENTS:,} elements, and cannot be sampled"
        }
    return {
        "args": args,
        "options": options,
        "arrays": tuple(map(Packed.of, arrays)),
        "results": tuple(None if each is None else Packed.of(each) for each in results),
        "is_sample": results is not whole,
        "input_precision": precision,
    }
