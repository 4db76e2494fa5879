"""ATen's ops, on the samples of PyTorch's own tests. A call's `module` is the contract that it serves."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import cache, partial
from itertools import filterfalse, islice
from typing import Any, TypeAlias

import torch
from msgspec.structs import replace
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, ReductionOpInfo, UnaryUfuncInfo
from torch.utils._pytree import tree_map_only

from basalt_cert.trials.recorded import Recorded
from basalt_cert.worker.op_sets.samples import (
    Sample,
    lengthened,
    reordered,
    repeated,
    spread_out,
    strided,
    with_data,
    with_first,
    with_special,
)
from basalt_cert.worker.protocol import RunOwnOp
from basalt_cert.worker.watching.calls import Watcher, Watching
from basalt_cert.worker.watching.compiled import watch_compiler
from basalt_cert.worker.watching.evidence import tensors_in

VALUES, STABILITY, SHAPES, SPECIALS = "C-PRC-01", "C-PRC-02", "C-CMP-03", "C-EXC-01"
_SAMPLES = {"quick": 4, "standard": 16, "thorough": 200}
_LONG = 67  # a vector's lanes several times over, and a tail
_FAR = 1 << 17  # elements, past which the work is shared among threads
_MOST_ELEMENTS = 1 << 22
_OF_ANY_VALUES = ("cumsum", "cummax", "cummin", "max", "min", "aminmax", "clamp", "where", "sort", "topk")
_OF_STRUCTURED_VALUES = re.compile("linalg|cholesky|^lu|solve|det|scatter|put|index|unpool|sorted|segment")
Run: TypeAlias = Callable[[], Any]


@cache
def _by_name() -> dict[str, list[Any]]:
    found = defaultdict(list)
    for info in op_db:
        short = info.name.removeprefix("nn.functional.").replace(".", "_")
        if "empty" not in short and "jiterator" not in short:
            found[f"aten.{info.aten_name if info.aten_name and '.' not in info.aten_name else short}"].append(
                info
            )
    return dict(found)


class _SampleWatcher(Watcher):
    def check_sources(self, tensors: Sequence[Any]) -> None:
        """Samples are made out of its sight."""

    def wants(self, op: object, tensors: Sequence[Any]) -> bool:
        """A lengthened sample is given up if its work grows as a power of its length, as in combinations."""
        if any(not x.is_nested and x.numel() > _MOST_ELEMENTS for x in tensors):
            raise MemoryError
        return super().wants(op, tensors)


def names() -> list[str]:
    return sorted(_by_name())


def calls_of(order: RunOwnOp) -> Iterator[Recorded]:
    device, dtype = order.device.framework_name("torch"), getattr(torch, order.dtype)
    kind, is_compiled = torch.device(device).type, order.spec.mode == "compile"
    calls: list[Any] = []
    # One for all, since a compiled graph reports to the one that saw it first.
    watcher = _SampleWatcher(calls.append)
    for info in (info for info in _by_name()[order.op] if info.supports_dtype(dtype, kind)):
        has_gradients = info.supports_autograd and dtype in info.supported_backward_dtypes(kind)
        torch.manual_seed(order.seed)
        most, samples = _SAMPLES[order.level], list[Any]()
        with suppress(Exception):
            samples += islice(info.sample_inputs_func(info, device, dtype, False), 50 * most)
        given = [(sample.input, tuple(sample.args), sample.kwargs) for sample in samples]
        given = [each for each in given if order.level == "thorough" or _elements(each) <= _FAR]
        chosen = _some(list(filterfalse(_is_empty, given)), most // 4 if is_compiled else most, order.seed)
        chosen += _some(list(filter(_is_empty, given)), most // (8 if is_compiled else 4), order.seed)
        for turn, sample in enumerate(chosen):
            runs = _compiled_calls if is_compiled else _eager_calls
            for contract, run in runs(info, sample, has_gradients, order.seed + turn):
                _watch(run, watcher)
                yield from (replace(call, module=contract) for call in calls if call.results or call.obstacle)
                calls.clear()


def _elements(sample: Sample) -> int:
    return sum(x.numel() for x in tensors_in(sample))


def _is_empty(sample: Sample) -> bool:
    return not all(x.numel() for x in tensors_in(sample))


def _some(samples: list[Sample], most: int, seed: int) -> list[Sample]:
    if not (samples and most):
        return []
    step = -(-len(samples) // most)
    return samples[seed % step :: step]


def _watch(run: Run, watcher: Watcher) -> None:
    """A call that raises has given no wrong result. It may be one that the library need not take."""
    with suppress(Exception), ExitStack() as hooks:
        watch_compiler(watcher, hooks)
        with Watching(watcher):
            run()


def _calling(function: Callable[..., Any], sample: Sample, has_gradients: bool = False) -> Run:
    if has_gradients:
        sample = with_data(sample, lambda x: x.requires_grad_())

    def run() -> Any:
        returned = function(sample[0], *sample[1], **sample[2])
        if results := [y for y in tensors_in(returned) if y.requires_grad]:
            leaves = [x for x in tensors_in(sample) if x.requires_grad]
            torch.autograd.grad(results, leaves, list(map(torch.randn_like, results)), allow_unused=True)
        return returned

    return run


def _eager_calls(info: Any, sample: Sample, has_gradients: bool, turn: int) -> Iterator[tuple[str, Run]]:
    """The samples take the layouts and the long axes in turn."""
    yield VALUES, _calling(info.op, sample, has_gradients)
    if _is_empty(sample):
        return
    if info.inplace_variant:
        yield VALUES, _calling(info.inplace_variant, with_data(sample, strided if turn % 2 else torch.clone))
    if info.supports_out:
        with suppress(Exception):
            out = tree_map_only(torch.Tensor, torch.empty_like, _calling(info.op, sample)())
            out = tree_map_only(torch.Tensor, reordered, out) if turn % 2 else out
            yield VALUES, _calling(info.op, (*sample[:2], sample[2] | {"out": out}))
    yield SHAPES, _calling(info.op, with_data(sample, strided))
    if _takes_any_values(info):
        yield SHAPES, _calling(info.op, with_first(sample, repeated))
        length = _FAR // torch.as_tensor(sample[0]).numel() + int(torch.randint(64, ()))
        yield SHAPES, _calling(info.op, lengthened(sample, max(length, 1), -(turn % 2)))
    if not _needs_its_values(info):
        sample = lengthened(sample, _LONG) if _takes_any_values(info) or turn % 2 else sample
    yield (
        SHAPES,
        _calling(info.op, (with_data if turn % 4 < 2 else with_first)(sample, reordered), has_gradients),
    )
    if (
        isinstance(info, BinaryUfuncInfo)
        and info.supports_rhs_python_scalar
        and torch.is_tensor(sample[1][0])
    ):
        number = spread_out(sample[1][0].flatten()[:1]).item()
        yield STABILITY, _calling(info.op, (with_first(sample, spread_out)[0], (number,), sample[2]))
    for contract, hostile in _hostile(info, sample):
        yield contract, _calling(info.op, hostile)


def _compiled_calls(info: Any, sample: Sample, has_gradients: bool, turn: int) -> Iterator[tuple[str, Run]]:
    """All have one shape, so that there is one compilation, and one more for another layout."""
    torch.compiler.reset()
    function = torch.compile(info.op)
    sample = lengthened(sample, _LONG) if _takes_any_values(info) else sample
    yield VALUES, _calling(function, sample, has_gradients)
    if turn % 2 or getattr(sample[0], "ndim", 0) > 3:
        yield SHAPES, _calling(function, with_first(sample, reordered), has_gradients)
    for contract, hostile in () if _is_empty(sample) else _hostile(info, sample):
        hostile = with_data(hostile, lambda x: x.requires_grad_(has_gradients))
        yield contract, partial(function, hostile[0], *hostile[1], **hostile[2])


def _hostile(info: Any, sample: Sample) -> Iterator[tuple[str, Sample]]:
    if _takes_any_values(info):
        yield STABILITY, with_data(sample, spread_out)
    if torch.is_tensor(sample[0]) and sample[0].is_floating_point():
        # Whether an Inf gives its limit or NaN in a longer formula depends on the formula.
        is_one_step = isinstance(info, UnaryUfuncInfo | BinaryUfuncInfo)
        for special in (torch.nan, torch.inf, -torch.inf) if is_one_step else (torch.nan,):
            yield SPECIALS, with_first(sample, with_special(special))


def _takes_any_values(info: Any) -> bool:
    is_plain = isinstance(info, UnaryUfuncInfo | BinaryUfuncInfo | ReductionOpInfo)
    has_loop = "polynomial" in info.name  # which turns as often as its second argument says
    return (is_plain and not has_loop and not info.name.startswith("masked.")) or info.name in _OF_ANY_VALUES


def _needs_its_values(info: Any) -> bool:
    """Repeated slices would make its matrix singular, or its indices collide."""
    return bool(_OF_STRUCTURED_VALUES.search(info.name))
