"""The dispatch mode that sees each op call of a program, below autograd and autocast."""

import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

import numpy as np
import torch
from msgspec.structs import replace
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode

from basalt_cert.numerics.bounded.aten.calls import outputs_of, written_by
from basalt_cert.numerics.bounded.aten.shadow import is_view, to_array, to_tensor
from basalt_cert.numerics.formats import wide
from basalt_cert.trials.recorded import Recorded, Share, Weights
from basalt_cert.worker.watching import collectives
from basalt_cert.worker.watching.decompositions import plain_form
from basalt_cert.worker.watching.evidence import Evidence, is_draw, obstacle_in, tensors_in, why_not_aten
from basalt_cert.worker.watching.provenance import Provenance
from basalt_cert.worker.watching.twins import Twin

aten = torch.ops.aten
Report: TypeAlias = Recorded | Share | Weights
MAX_CALLS = 200_000  # of one process
OUTSIDE = "outside"  # stands for the op of a call that PyTorch did not see
_OWN_FOLDER = str(Path(__file__).parent)
_DISTRIBUTED = tuple(str(Path(torch.__file__).parent / each) for each in ("distributed", "nn/parallel"))
_NOT_WORK = (
    "_local_scalar_dense",
    "resize_",
    "set_",
    "record_stream",
    "is_same_size",
    "is_pinned",
    "_pin_memory",
    "barrier",
    "monitored_barrier_",
    "_has_compatible_shallow_copy_type",
    # These only read or store the parts of a quantised tensor.
    *("q_scale", "q_zero_point", "qscheme", "q_per_channel_axis", "q_per_channel_scales"),
    *("q_per_channel_zero_points", "int_repr", "linear_prepack", "linear_unpack"),
)
_MADE_FROM_NUMBERS = ("arange", "linspace", "logspace")
_FOR_EACH = ("_foreach_", "_fused_adam", "_fused_sgd", "_fused_adagrad")


def _name(op: Any) -> str:
    return str(op.__name__).partition(".")[0]


@cache
def _is_work(op: Any, has_inputs: bool) -> bool:
    """Not a view, not an allocation, and no question about a tensor's form."""
    name = _name(op)
    if not isinstance(op, torch._ops.OpOverload):
        return True
    if op.namespace in ("prim", "profiler") or name in _NOT_WORK or is_view(op):
        return False
    if name.startswith(("_assert", "sym_", "_linalg_check")):
        return False
    return name in _MADE_FROM_NUMBERS or (
        has_inputs and not (name.endswith("_like") or name.startswith("new_"))
    )


def _holds_no_values(x: Any) -> bool:
    return x.is_meta or isinstance(x, FakeTensor)


def _is_bookkeeping(tensors: Sequence[Any]) -> bool:
    """PyTorch's distributed code and its `ctc_loss` write sizes and indices through pointers."""
    callers = (frame.f_code for frame, _ in traceback.walk_stack(None))
    caller = next(each for each in callers if not each.co_filename.startswith(_OWN_FOLDER))
    if caller is torch.nn.functional.ctc_loss.__code__:
        return all(x.ndim == 1 for x in tensors)
    return caller.co_filename.startswith(_DISTRIBUTED) and not any(x.is_floating_point() for x in tensors)


class Watcher:
    """What all threads of one program share."""

    def __init__(self, send: Callable[[Report], None], is_on: bool = True, is_aside: bool = False) -> None:
        self.send, self.is_on, self.is_aside = send, is_on, is_aside
        self.calls = self.past_limit = 0
        self._forms: set[int] = set()
        self.provenance, self._local = Provenance(), threading.local()
        self.names: WeakKeyDictionary[Any, str] = WeakKeyDictionary()  # of modules

    @property
    def modules(self) -> list[str]:
        """The names of those that this thread is in, outermost first."""
        modules: list[str] = vars(self._local).setdefault("modules", [""])
        return modules

    def report(self, call: Recorded) -> None:
        is_aside = self.is_aside or getattr(self._local, "is_aside", False)
        self.send(replace(call, is_aside=True) if is_aside else call)

    def set_thread_aside(self) -> None:
        self._local.is_aside = True

    def wants(self, op: object, tensors: Sequence[Any]) -> bool:
        """Past the limit, only a call of a new op, dtype or shape is judged."""
        form = hash((op, *((x.dtype, None if x.is_nested else str(x.shape)) for x in tensors)))
        self.calls += 1
        if self.calls > MAX_CALLS and form in self._forms:
            self.past_limit += 1
            return False
        self._forms.add(form)
        return True

    @property
    def is_paused(self) -> bool:
        return not self.is_on or bool(getattr(self._local, "is_paused", False))

    @contextmanager
    def paused(self) -> Iterator[None]:
        before, self._local.is_paused = getattr(self._local, "is_paused", False), True
        try:
            yield
        finally:
            self._local.is_paused = before

    def check_sources(self, tensors: Sequence[Any]) -> None:
        with self.paused():
            is_foreign = self.provenance.is_foreign(tensors)
        if is_foreign and not _is_bookkeeping(tensors):
            where = self.modules[-1] or "the model itself"
            why = f"code that PyTorch does not see, such as a Triton kernel, made values that {where} uses"
            self.report(Recorded(OUTSIDE, self.modules[-1], "unknown", (), obstacle=why, is_numbered=False))


class Watching(TorchDispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True

    def __init__(self, watcher: Watcher) -> None:
        super().__init__()
        self._watcher = watcher

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise PyTorch imports its compiler, which takes seconds.

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Otherwise what should be compiled runs eagerly.

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), options: Any = None) -> Any:
        options, watcher = options or {}, self._watcher
        if watcher.is_paused:
            return op(*args, **options)
        inputs = tensors_in((args, options))
        if any(map(_holds_no_values, inputs)):
            return op(*args, **options)
        if not _is_work(op, bool(inputs)):
            result = op(*args, **options)
            if _name(op) in ("_local_scalar_dense", "lift_fresh"):
                watcher.check_sources(inputs)
            elif not is_view(op) or _name(op) in _NOT_WORK:
                watcher.provenance.note(tensors_in(result))
            return result
        watcher.check_sources(inputs)
        if not watcher.wants(op, inputs):
            calls = []
        elif collectives.is_known(op):
            result = collectives.run(op, args, watcher.modules[-1], watcher.send)
            watcher.provenance.note(inputs)
            return result
        else:
            calls = [_Call(op, *each) for each in _one_by_one(op, args, options)]
        result = op(*args, **options)
        if any(map(_holds_no_values, tensors_in(result))):  # As when a model is built before it is loaded.
            return result
        # A norm updates its running statistics, though its schema does not say so.
        is_opaque = "_norm" in _name(op) or why_not_aten(op)
        watcher.provenance.note(
            [*tensors_in(result), *(inputs if is_opaque else written_by(op, args, options))]
        )
        for place, call in enumerate(calls):
            own = result[place : place + 1] if len(calls) > 1 and result else result
            watcher.report(replace(call.finished(own, watcher.modules[-1]), is_numbered=bool(inputs)))
        return result


def _one_by_one(op: Any, args: Any, options: dict[str, Any]) -> list[tuple[Any, dict[str, Any]]]:
    """An optimiser's step on a list of tensors is judged as one call for each."""
    if not _name(op).startswith(_FOR_EACH):
        return [(args, options)]
    count = max(len(arg) for arg in args if isinstance(arg, list | tuple))
    return [
        ([arg[n : n + 1] if isinstance(arg, list | tuple) else arg for arg in args], options)
        for n in range(count)
    ]


class _Call:
    """One op call, from just before it is made."""

    def __init__(self, op: Any, args: Sequence[Any], options: dict[str, Any]) -> None:
        self._op, self._args, self._options, self._evidence = op, args, options, Evidence()
        self._plain = plain_form(op, args, options)
        if self._plain:
            self._twin = Twin(self._plain.steps, self._plain.args)
            return
        is_op = isinstance(op, torch._ops.OpOverload)
        self._evidence.obstacle = obstacle_in(tensors_in((args, options))) if is_op else why_not_aten(op)
        if is_draw(op):
            self._evidence.obstacle = "it is random"
        self._evidence.before(op, args if self._evidence.obstacle else _as_judged(op, args), options)
        written = written_by(op, args, options) if is_op and why_not_aten(op) else []
        self._written = tuple(self._evidence.name_of(x)["value"] for x in written)

    def finished(self, result: Any, module: str) -> Recorded:
        op, args, evidence = self._op, self._args, self._evidence
        name = ".".join(str(op).split(".")[:2])
        if self._plain:
            written = [self._plain.args[place] for place in self._twin.written]
            return self._twin.report(
                name, module, self._twin.outputs, [*self._plain.results(result), *written]
            )
        if evidence.obstacle:
            return replace(evidence.report(name, module, [], []), is_draw=is_draw(op))
        outputs = outputs_of(op, args, self._options, result)
        if op is aten.native_dropout.default and args[2] is not False:  # It is judged given its mask.
            evidence = Evidence()
            evidence.before(
                aten.native_dropout_backward.default,
                [args[0], outputs.pop(), 1 / (1 - args[1]) if args[1] < 1 else 0.0],
                {},
            )
        elif op is aten.topk.default and args[4:] == (False,) and outputs[0].ndim:
            outputs = _ranked(args[2], args[3], *outputs)
        elif op is aten.mkldnn_rnn_layer.default:
            outputs = outputs[:3]  # Its workspace holds any bits at all.
        elif _is_by_experts(op, args):
            outputs = [outputs[0][: int(args[2][-1])]]
        found = evidence.report(name, module, evidence.after(outputs), outputs)
        return replace(
            found,
            written=self._written,
            shapes=tuple(tuple(x.shape) for x in tensors_in((args, self._options))),
        )


def _is_by_experts(op: Any, args: Sequence[Any]) -> bool:
    return _name(op) == "_grouped_mm" and (args[0].ndim, args[1].ndim) == (2, 3) and bool(args[2:3])


def _as_judged(op: Any, args: Sequence[Any]) -> Sequence[Any]:
    """Arguments that ask for the same, without what is open or what the call does not touch."""
    if op is aten.topk.default:
        return args[:4]
    if op is aten.mkldnn_rnn_layer_backward.default:
        return [*args[:-1], None]
    if _is_by_experts(op, args):  # Rows past the last group's end are never written.
        return [args[0][: int(args[2][-1])], *args[1:]]
    if op is aten.embedding.default and args[1].numel():
        rows, places = np.unique(index := to_array(args[1]), return_inverse=True)
        if rows[0] >= 0 and rows[-1] < len(args[0]):
            return [to_tensor(to_array(args[0])[rows]), to_tensor(places.reshape(index.shape))]
    return args


def _ranked(axis: int, largest: bool, *results: Any) -> list[Any]:
    """The results of an unsorted topk, whose order is up to the kernel, as those of a sorted one."""
    values, indices = map(to_array, results)
    order = np.flip(np.argsort(wide(values), axis), axis if largest else ())
    return [to_tensor(np.take_along_axis(each, order, axis)) for each in (values, indices)]
