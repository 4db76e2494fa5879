"""The second source of trials: calls that a PyTorch program has made. Their own steps are the reference."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from basalt_cert.errors import describe
from basalt_cert.numerics.bounded.aten.calls import outputs_of
from basalt_cert.numerics.bounded.aten.shadow import to_tensor
from basalt_cert.numerics.declarations import Arithmetic, Behaviour
from basalt_cert.numerics.formats import DTYPES, FLOAT32, FLOAT64, FORMATS, Array, is_real, name_of
from basalt_cert.numerics.spread.rounding import Inputs
from basalt_cert.ops.model import Op, Trait
from basalt_cert.ops.signature import Kind, Operand
from basalt_cert.trials.fused_calls import STEPS
from basalt_cert.trials.limits import Expectation, NoExpectation, Standard
from basalt_cert.trials.recorded import Recorded, Step
from basalt_cert.trials.trial import Attempt, Trial, digest_of

SAMPLED_FROM = 1 << 18  # elements in a call's largest tensor
_MOST_STEPS = 150  # of a graph; past that the error rules say nothing, and take long to say it


def aten_op(name: str) -> Any:
    return reduce(getattr, name.split("."), torch.ops)


def _run_step(step: Step, values: list[Any]) -> list[Any]:
    def restored(arg: Any) -> Any:
        if isinstance(arg, dict):
            return values[arg["value"]] if "value" in arg else getattr(torch, arg["torch"])
        return list(map(restored, arg)) if isinstance(arg, list) else arg

    op, args = aten_op(step.op), restored(step.args)
    options = {name: restored(each) for name, each in step.options.items()}
    if steps := STEPS.get(op.overloadpacket.__name__):
        named = dict(zip((each.name for each in op._schema.arguments), args, strict=False))
        made = tree_leaves(steps(**named, **options))
    else:
        made = outputs_of(op, args, options, op(*args, **options))
    made = [torch.tensor(each) if isinstance(each, bool | int | float) else each for each in made]
    return [*made, *[None] * step.results][: step.results]


def run_steps(call: Recorded, tensors: Sequence[Any]) -> list[Any]:
    """Every tensor of the call, by its number."""
    values = list(tensors)
    for place, strides in enumerate(call.strides):
        if strides and (x := values[place]).ndim == len(strides) and x.shape == call.arrays[place].shape:
            values[place] = x.new_empty_strided(x.shape, strides).copy_(x)
    for step in call.steps:
        values += _run_step(step, values)
    return values


@dataclass(frozen=True)
class ProgramCall:
    id: str
    recorded: Recorded
    seed: None = None

    @cached_property
    def args(self) -> tuple[Array, ...]:
        return tuple(packed.array() for packed in self.recorded.arrays)

    @cached_property
    def places(self) -> list[int]:
        """Of the results that are judged. What a kernel saves for its backward pass is its own affair."""
        call = self.recorded
        if len(call.steps) > 1 or len(call.results) == 1:
            return list(range(len(call.results)))
        try:
            with torch.no_grad():
                values = run_steps(call, list(map(to_tensor, self.args)))
        except Exception as error:  # Such as an op that only this device has.
            raise NoExpectation(f"it cannot be followed on the host ({describe(error)[:120]})") from None
        forms = [None if (x := values[n]) is None else (f"{x.dtype}", tuple(x.shape)) for n in call.outputs]
        return [n for n, y in enumerate(call.results) if n == 0 or forms[n] == (f"torch.{y.dtype}", y.shape)]

    @cached_property
    def op(self) -> Op:
        call, outputs = self.recorded, [self.recorded.outputs[place] for place in self.places]

        def reference(*tensors: Any) -> list[Any]:
            values = run_steps(call, tensors)
            return [values[number] for number in outputs]

        kinds = (Kind.REAL if is_real(arg) else Kind.WHOLE for arg in self.args)
        is_graph = len(call.steps) > 1
        return Op(
            call.op,
            tuple(Operand(f"number {place + 1}", kind) for place, kind in enumerate(kinds)),
            reference,
            friendly={},
            roles=(),
            arrays="torch",
            traits=frozenset([Trait.FUSES] if is_graph else []),
            is_users=True,
            holds_tensors=is_graph,
            by_replays=len(call.steps) > _MOST_STEPS or (is_graph and self.is_large),
        )

    @cached_property
    def is_large(self) -> bool:
        arrays = (*self.recorded.arrays, *self.recorded.results)
        return max(int(np.prod(each.shape)) for each in arrays) > SAMPLED_FROM

    def standard(self, behaviour: Behaviour) -> Standard:
        dtypes = {name_of(arg.dtype) for arg in self.args if is_real(arg)}
        is_double = dtypes == {self.recorded.dtype} == {FLOAT64.name}
        tested = FORMATS[self.recorded.dtype] if is_double or self.recorded.dtype in DTYPES else FLOAT32
        return Standard(self.op, Arithmetic(tested, behaviour), inputs=Inputs.REAL)

    @np.errstate(all="ignore")
    def trial(self) -> Trial:
        """Raises `NoExpectation`, with the reason why it cannot be judged."""
        if self.recorded.obstacle:
            raise NoExpectation(self.recorded.obstacle)
        standard = self.standard(Behaviour())
        expected = Expectation(()) if self.is_large else standard.expectation(self.args)
        is_sharp = self.is_large or standard.is_sharp(expected, self.args)
        return Trial((Attempt(self.args),), (expected,), is_sharp, digest=digest_of(self.args))
