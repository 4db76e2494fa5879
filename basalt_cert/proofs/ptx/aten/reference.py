"""Calls the function on a proof's buffers, and leaves its results in them as a launch would."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from basalt_cert.errors import InputError, describe
from basalt_cert.proofs.functions import Function
from basalt_cert.proofs.ptx.aten.cells import Array
from basalt_cert.proofs.ptx.aten.symbolic import NoWayOut, Symbols
from basalt_cert.proofs.ptx.buffers import regions_of
from basalt_cert.proofs.ptx.execute import Execution
from basalt_cert.proofs.ptx.regions import Region
from basalt_cert.proofs.ptx.spec import Buffer, TorchFunction
from basalt_cert.proofs.ptx.stops import Deadline, LimitReached, Refused
from basalt_cert.proofs.ptx.terms import FLOATS

MAX_CELLS = 1 << 22


def run_function(
    function: Function, given: TorchFunction, buffers: Mapping[str, Buffer], deadline: Deadline
) -> Execution:
    run, symbols = Execution("reference", buffers, regions_of(buffers, "reference")), Symbols(deadline)
    run.assumptions.add(f"each op of {given.python} is what PyTorch {torch.__version__} decomposes it into")
    names = {arg for arg in given.args if isinstance(arg, str)}
    if sum(buffers[name].count for name in names) > MAX_CELLS:
        run.stop = LimitReached("size_limit", f"A PyTorch function takes at most {MAX_CELLS:,} cells.")
        return run
    tensors = {name: _tensor(buffers[name], run.regions[name], symbols) for name in names}
    try:
        args = [tensors[arg].view(tensors[arg].shape) if isinstance(arg, str) else arg for arg in given.args]
        with sdpa_kernel(SDPBackend.MATH), NoWayOut(symbols), symbols:
            returned = function.call(*args)
        results = tensors | _named(returned, given, buffers, tensors)
        for name, tensor in results.items():
            if buffers[name].is_result:
                cells = symbols.read(tensor).to(getattr(torch, buffers[name].dtype))
                _store(cells, run.regions[name], function.path.name)
    except Refused as refusal:
        run.stop = Refused(f"In the reference, {refusal}", function.place(refusal))
    except LimitReached as limit:
        run.stop = limit
    except (InputError, MemoryError):
        raise
    except (Exception, SystemExit) as error:
        raise InputError(f"{function.place(error)}: the reference raises {describe(error)}") from error
    return run


def _tensor(buffer: Buffer, region: Region, symbols: Symbols) -> Any:
    """With placeholders that are in the buffer's range, so that they can serve as indices."""
    dtype, shape = getattr(torch, buffer.dtype), (buffer.count,) if buffer.shape is None else buffer.shape
    cells = [region.initial(index) for index in range(buffer.count)]
    if all(isinstance(cell, int) for cell in cells):
        return torch.from_numpy(np.array(cells, f"u{region.item}")).view(dtype).reshape(shape)
    low, high = (1, 1) if buffer.kind in FLOATS else buffer.range
    tensor = torch.full(shape, min(max(low, 1), high)).to(dtype)
    symbols.write(tensor, np.array(cells, object))
    return tensor


def _named(
    returned: Any, given: TorchFunction, buffers: Mapping[str, Buffer], args: dict[str, Any]
) -> dict[str, Any]:
    """A function that returns nothing has worked in place."""
    if not given.results or (returned is None and args.keys() >= set(given.results)):
        return {}
    tensors = list(returned) if isinstance(returned, tuple | list) else [returned]
    if len(tensors) != len(given.results) or not all(isinstance(each, torch.Tensor) for each in tensors):
        found = ", ".join(type(each).__name__ for each in tensors) or "nothing"
        raise InputError(
            f"{given.python} returns {found}, not a tensor for each of {', '.join(given.results)}"
        )
    for name, tensor in zip(given.results, tensors, strict=True):
        wanted = buffers[name].shape
        is_transposed = wanted and len(wanted) == tensor.ndim and wanted != tuple(tensor.shape)
        if tensor.numel() != buffers[name].count or is_transposed:
            size = f"the shape {list(wanted)}" if wanted else f"{buffers[name].count} cells"
            raise InputError(
                f"{given.python} returns the shape {list(tensor.shape)} for {name}, which has {size}"
            )
    return dict(zip(given.results, tensors, strict=True))


def _store(cells: Array, region: Region, where: str) -> None:
    for index, cell in enumerate(cells.flat):
        if cell != region.initial(index):
            region.cells[index * region.item], region.last_store[index * region.item] = cell, where
