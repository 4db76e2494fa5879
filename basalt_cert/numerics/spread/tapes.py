"""Replays of a PyTorch reference. It runs once as written, and its ATen calls are kept on a tape.

The real calls settle the dtypes and the control flow. Beside each runs its twin in float64.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from basalt_cert.errors import describe
from basalt_cert.numerics.bounded.aten.calls import dtype_name, outputs_of, step_by_step
from basalt_cert.numerics.bounded.aten.shadow import is_composite
from basalt_cert.numerics.bounded.value import IsRandom, NoRule
from basalt_cert.numerics.formats import Array
from basalt_cert.numerics.spread.aten_steps import Tensor, is_real, plain_name, run_step, values_of, widened
from basalt_cert.numerics.spread.rounding import Rounding

_LARGE_WEIGHT = 1 << 18  # Such a tensor feeds long sums, whose own error dwarfs its rounding.
_WEIGHTS = WeakIdKeyDictionary()
_SHAPED_BY_VALUES = (torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output)


@dataclass(frozen=True, slots=True)
class Slot:
    """Stands for a tensor among a step's arguments."""

    number: int


@dataclass(frozen=True, slots=True)
class Step:
    op: Any
    args: list[Any]
    options: dict[str, Any]
    held: list[str]
    results: list[int]  # their slots; -1 for what is no tensor


def _filled(arg: Any, values: dict[int, Tensor]) -> Any:
    if type(arg) is Slot:
        return values[arg.number]
    return [_filled(each, values) for each in arg] if type(arg) is list else arg


def _slots_in(arg: Any) -> list[int]:
    if type(arg) is Slot:
        return [arg.number]
    return [number for each in arg for number in _slots_in(each)] if type(arg) is list else []


def _several(result: Any) -> Sequence[Any]:
    return result if isinstance(result, tuple | list) else [result]


def _entering(x: Tensor, rounding: Rounding) -> Tensor:
    """A copy in float64, as a replay takes it in."""
    twin = x.detach().to(widened(x.dtype), copy=True)
    if is_real(twin) and rounding.turn:
        values_of(twin)[...] = rounding.input(values_of(twin))
    return twin


def _weight(real: Tensor) -> Tensor:
    """A copy in float64. Tapes share those that are large."""
    if real.numel() <= _LARGE_WEIGHT:
        return real.detach().to(widened(real.dtype), copy=True)
    if real not in _WEIGHTS:
        _WEIGHTS[real] = widened(real.detach())
    return _WEIGHTS[real]


@dataclass
class Tape:
    inputs: int  # They have the first slots.
    steps: list[Step] = field(default_factory=list)
    weights: dict[int, Tensor] = field(default_factory=dict)  # tensors that the reference holds itself
    results: list[int] = field(default_factory=list)
    dtypes: list[str] = field(default_factory=list)  # of its results
    is_steered: bool = False  # by real values, so that another run may take other steps

    @cached_property
    def _last_uses(self) -> list[list[int]]:
        last = {
            number: place
            for place, step in enumerate(self.steps)
            for number in (*step.results, *_slots_in([*step.args, *step.options.values()]))
        }
        done: list[list[int]] = [[] for _ in self.steps]
        for number in last.keys() - {*self.results, -1}:
            done[last[number]].append(number)
        return done

    def replay(self, inputs: Sequence[Tensor], rounding: Rounding) -> list[Array]:
        values = {number: _entering(x, rounding) for number, x in enumerate(inputs)}
        for number, weight in self.weights.items():
            values[number] = weight if weight.numel() > _LARGE_WEIGHT else _entering(weight, rounding)
        for step, done in zip(self.steps, self._last_uses, strict=True):
            options = {name: _filled(each, values) for name, each in step.options.items()}
            result = run_step(step.op, _filled(step.args, values), options, step.held, rounding)
            values.update(zip(step.results, _several(result), strict=False))
            for number in done:
                del values[number]
        return [np.array(values_of(values[number])) for number in self.results]


class _Recording(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, inputs: Sequence[Tensor], rounding: Rounding) -> None:
        super().__init__()
        self.tape, self._rounding = Tape(len(inputs)), rounding
        self._twins, self._count = WeakIdKeyDictionary(), 0
        for x in inputs:
            self._keep(x, _entering(x, rounding))

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise PyTorch imports its compiler, which takes seconds.

    def _keep(self, real: Tensor, twin: Tensor) -> int:
        self._twins[real], self._count = (self._count, twin), self._count + 1
        return self._count - 1

    def twin_of(self, real: Tensor) -> tuple[int, Tensor]:
        if real not in self._twins:
            weight = _weight(real)
            twin = weight if weight.numel() > _LARGE_WEIGHT else _entering(weight, self._rounding)
            self.tape.weights[self._keep(real, twin)] = weight
        found: tuple[int, Tensor] = self._twins[real]
        return found

    def _spelled(self, arg: Any, values: dict[int, Tensor]) -> Any:
        if isinstance(arg, list | tuple):
            return [self._spelled(each, values) for each in arg]
        if not isinstance(arg, torch.Tensor):
            return widened(arg)
        number, values[number] = self.twin_of(arg)
        return Slot(number)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), options: Any = None) -> Any:
        options = options or {}
        if is_composite(op):
            with self:
                return op.decompose(*args, **options)
        if torch.Tag.nondeterministic_seeded in op.tags:
            raise IsRandom(str(op.overloadpacket))
        values: dict[int, Tensor] = {}
        spelled, named = (
            self._spelled(args, values),
            {k: self._spelled(v, values) for k, v in options.items()},
        )
        has_reals = any(map(is_real, values.values()))
        result = op(*args, **options)
        parts = outputs_of(op, args, options, result)
        last = next((each for each in reversed(args) if torch.is_tensor(each)), None)
        held = [
            dtype_name(each.dtype.to_real()) if isinstance(each, torch.Tensor) else ""
            for each in (*parts, last)
        ]
        try:
            filled = {name: _filled(each, values) for name, each in named.items()}
            twins = run_step(op, _filled(spelled, values), filled, held, self._rounding)
        except (RuntimeError, TypeError, AssertionError) as error:
            raise NoRule(
                f"{op.overloadpacket}, which does not run in float64 ({describe(error)[:120]})"
            ) from error
        is_choice = has_reals and any(torch.is_tensor(each) and each.dtype == torch.int64 for each in parts)
        if not op.is_view:
            is_shaped = any(tag in op.tags for tag in _SHAPED_BY_VALUES) and plain_name(op) != "index"
            is_masked = plain_name(op) == "index" and any(
                torch.is_tensor(x) and x.dtype == torch.bool for x in args[1]
            )
            self.tape.is_steered |= is_shaped or is_masked or (is_choice and "pool" not in plain_name(op))
        if not any(map(torch.is_tensor, parts)):
            return twins
        slots = [
            self._paired(real, twin, op.is_view) for real, twin in zip(parts, _several(twins), strict=True)
        ]
        self.tape.steps.append(Step(op, spelled, named, held, slots))
        return result

    def _paired(self, real: Any, twin: Any, is_view: bool) -> int:
        if not torch.is_tensor(real):
            return -1
        if not (is_real(real) or is_view):  # What the reference does next must follow the twin's choices.
            real.copy_(twin)
        return self._keep(real, twin)


def record(
    run: Callable[[], Sequence[Tensor]], inputs: Sequence[Tensor], rounding: Rounding
) -> tuple[Tape, list[Array]]:
    """`run` calls the reference on `inputs`. The results are those of its twin."""
    recording = _Recording(inputs, rounding)
    with step_by_step(), recording:
        results = run()
    slots, twins = zip(*map(recording.twin_of, results), strict=True)
    recording.tape.results, recording.tape.dtypes = list(slots), [dtype_name(each.dtype) for each in results]
    return recording.tape, [np.array(values_of(twin)) for twin in twins]
