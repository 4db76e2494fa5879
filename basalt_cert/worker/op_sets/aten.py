"""ATen's ops, on the samples of PyTorch's own tests. A call's `module` is the contract that it serves."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import cache
from itertools import islice
from typing import Any

import torch
from msgspec.structs import replace
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, ReductionOpInfo, UnaryUfuncInfo
from torch.utils._pytree import tree_map_only

from basalt_cert.trials.recorded import Recorded
from basalt_cert.worker.protocol import RunOwnOp
from basalt_cert.worker.watching.calls import Watcher, Watching
from basalt_cert.worker.watching.compiled import watch_compiler
from basalt_cert.worker.watching.evidence import tensors_in

VALUES, STABILITY, SHAPES, SPECIALS = "C-PRC-01", "C-PRC-02", "C-CMP-03", "C-EXC-01"
_SAMPLES = {"quick": 4, "standard": 16, "thorough": 200}
_OF_ANY_SHAPE = (UnaryUfuncInfo, BinaryUfuncInfo, ReductionOpInfo)
_LONG = 67  # a vector's lanes several times over, and a tail
Sample = tuple[Any, tuple[Any, ...], dict[str, Any]]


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


def names() -> list[str]:
    return sorted(_by_name())


def calls_of(order: RunOwnOp) -> Iterator[Recorded]:
    device, dtype = order.device.framework_name("torch"), getattr(torch, order.dtype)
    for info in (
        info for info in _by_name()[order.op] if info.supports_dtype(dtype, torch.device(device).type)
    ):
        is_compiled, most = order.spec.mode == "compile", _SAMPLES[order.level]
        has_gradients = info.supports_autograd and dtype in info.supported_backward_dtypes(
            torch.device(device).type
        )
        torch.manual_seed(order.seed)
        samples: list[Any] = []
        with suppress(Exception):
            samples += islice(info.sample_inputs_func(info, device, dtype, False), 50 * most)
        samples = [each for each in samples if all(x.numel() for x in tensors_in([each.input, each.args]))]
        step = -(-len(samples) // (max(most // 4, 1) if is_compiled else most)) or 1
        function = torch.compile(info.op) if is_compiled else info.op
        for sample in samples[order.seed % step :: step]:
            given = sample.input, tuple(sample.args), sample.kwargs
            for contract, run in _calls(info, function, given, has_gradients, is_compiled):
                yield from (replace(call, module=contract) for call in _watched(run))


def _watched(run: Callable[[], object]) -> list[Recorded]:
    """A call that raises has given no wrong result. It may be one that the library need not take."""
    calls: list[Any] = []
    watcher = Watcher(calls.append)
    watcher.check_sources = lambda tensors: None  # type: ignore[method-assign]
    with suppress(Exception), ExitStack() as hooks:
        watch_compiler(watcher, hooks)
        with Watching(watcher):
            run()
    return [call for call in calls if call.results or call.obstacle]


def _calls(
    info: Any, function: Callable[..., Any], sample: Sample, has_gradients: bool, is_compiled: bool
) -> Iterator[tuple[str, Callable[[], object]]]:
    def calling(op: Callable[..., Any], given: Sample) -> Callable[[], object]:
        if is_compiled:
            torch.compiler.reset()
        return lambda: op(given[0], *given[1], **given[2])

    if has_gradients:
        leaves = _with_reals(sample, lambda x: x.clone().requires_grad_())
        yield VALUES, _with_backward(calling(function, leaves), tensors_in(leaves))
    else:
        yield VALUES, calling(function, sample)
    if is_compiled:
        return
    yield SHAPES, calling(function, _with_reals(sample, _strided))
    if info.inplace_variant:
        yield VALUES, calling(info.inplace_variant, _with_reals(sample, torch.clone))
    if info.supports_out:
        with suppress(Exception):
            out = tree_map_only(torch.Tensor, torch.empty_like, calling(function, sample)())
            yield VALUES, calling(function, (*sample[:2], sample[2] | {"out": out}))
    if isinstance(info, _OF_ANY_SHAPE) and not info.name.startswith("masked."):
        sample = _lengthened(sample)
        yield SHAPES, calling(function, sample)
        yield STABILITY, calling(function, _with_reals(sample, _spread_out))
    if torch.is_tensor(first := sample[0]) and first.is_floating_point() and first.layout == torch.strided:
        # Whether an Inf gives its limit or NaN in a longer formula depends on the formula.
        is_one_step = isinstance(info, UnaryUfuncInfo | BinaryUfuncInfo)
        for special in (torch.nan, torch.inf, -torch.inf) if is_one_step else (torch.nan,):
            planted = first.contiguous().clone()
            planted.view(-1)[first.numel() // 2] = special
            yield SPECIALS, calling(function, (planted, *sample[1:]))


def _with_backward(forward: Callable[[], object], tensors: Sequence[Any]) -> Callable[[], object]:
    def run() -> None:
        if results := [y for y in tensors_in(forward()) if y.requires_grad]:
            leaves = [x for x in tensors if x.requires_grad]
            torch.autograd.grad(results, leaves, list(map(torch.randn_like, results)), allow_unused=True)

    return run


def _with_reals(sample: Sample, change: Callable[[Any], Any]) -> Sample:
    def changed(x: Any) -> Any:
        return change(x.detach()) if x.is_floating_point() and x.layout == torch.strided else x

    first, others = tree_map_only(torch.Tensor, changed, sample[:2])
    return first, others, sample[2]


def _strided(x: Any) -> Any:
    return torch.stack([x, x.new_full(x.shape, torch.nan)], -1)[..., 0]


def _lengthened(sample: Sample) -> Sample:
    """The last axis of each tensor that has the first one's, repeated to a length with a tail."""
    length = sample[0].shape[-1:] if torch.is_tensor(sample[0]) else ()

    def longer(x: Any) -> Any:
        if not length or x.shape[-1:] != length or not length[0]:
            return x
        return x[..., torch.randint(length[0], (_LONG,), device=x.device)]

    first, others, options = tree_map_only(torch.Tensor, longer, sample)
    return first, others, options


def _spread_out(x: Any) -> Any:
    return x * torch.randint(-10, 7, x.shape, device=x.device).exp2().to(x.dtype)
