"""Writes one side of a comparison down as a reference: its own steps, from what the two sides share."""

from dataclasses import dataclass
from typing import Any

import torch

from basalt_cert.numerics.bounded.aten.calls import dtype_name
from basalt_cert.numerics.bounded.aten.shadow import to_array
from basalt_cert.numerics.formats import DTYPES, FLOAT32, FLOAT64, FORMATS
from basalt_cert.numerics.spread.aten_steps import plain_name
from basalt_cert.trials.recorded import Packed, Recorded, Step
from basalt_cert.worker.watching.evidence import plainly_spelled
from basalt_cert.worker.watching.history import Geometry, Made, State, Use, ancestors

MAX_STEPS = 100_000
_COPIES = ("_to_copy", "clone", "copy")


@dataclass(frozen=True)
class Side:
    use: Use
    inputs: list[State]
    calls: list[Made]  # in the order in which they were made
    obstacle: str  # why it cannot serve as the reference

    @classmethod
    def of(cls, own: Use, other: Use) -> "Side":
        shared = {state for state in ancestors(other.state) if state.memory is not None}
        states = ancestors(own.state, shared)
        inputs = [state for state in states if state in shared or not state.maker]
        made = {state.maker for state in states if state.maker and state not in shared}
        calls = sorted(made, key=lambda call: call.time)
        if calls and other.state in inputs:  # A round trip, such as a quantiser's, need not be exact.
            return cls(own, inputs, calls, "one side is made from the other")
        return cls(own, inputs, calls, _obstacle(inputs, calls))


def _obstacle(inputs: list[State], calls: list[Made]) -> str:
    if any(call.op is None for call in calls):
        return "both sides come from kernels that PyTorch does not see into"
    if not any(call.uses and plain_name(call.op) not in _COPIES for call in calls):
        return "the reference side is a stored value, not computed in the test"
    if len(calls) > MAX_STEPS:
        return f"the reference side has more steps than the limit of {MAX_STEPS:,}"
    if any(state.whole.dtype.is_complex for state in inputs):
        return "the reference side has complex inputs"
    return ""


def dtype_under_test(kernel: Side, values: Any) -> tuple[str, str]:
    """That of the kernel's own result, which a test may have widened, and the narrowest that it was given."""
    states = [*kernel.inputs, *(use.state for call in kernel.calls for use in call.uses), kernel.use.state]
    names = {dtype_name(state.whole.dtype) for state in states} & {*DTYPES, FLOAT64.name}
    by_width = sorted(
        names | {dtype_name(values.dtype)} & FORMATS.keys(), key=lambda name: FORMATS[name].bits
    )
    holding = (
        name
        for name in by_width
        if values.to(getattr(torch, name)).to(values.dtype).nan_to_num().equal(values.nan_to_num())
    )
    return next(holding), next((name for name in by_width if name in names), FLOAT32.name)


class _Writer:
    def __init__(self, inputs: list[State]) -> None:
        self.steps: list[Step] = []
        self.arrays: list[Packed] = []
        # The number of the tensor that holds each state, and its geometry there.
        self._held: dict[State, tuple[int, Geometry]] = {}
        for number, state in enumerate(inputs):
            length = state.memory.nbytes() // state.whole.dtype.itemsize
            is_whole = _is_packed(state.whole) and torch.Size(state.whole.shape).numel() == length
            geometry = state.whole if is_whole else Geometry(state.whole.dtype, (length,), (1,), 0)
            self.arrays.append(Packed.of(to_array(state.tensor(geometry))))
            self._held[state] = number, geometry
        self._count = len(inputs)

    def add(self, op: str, *args: Any, results: int = 1, **options: Any) -> dict[str, int]:
        self.steps.append(Step(op, list(args), options, results))
        self._count += results
        return {"value": self._count - results}

    def spelled(self, arg: Any) -> Any:
        if not isinstance(arg, Use):
            return list(map(self.spelled, arg)) if isinstance(arg, list) else plainly_spelled(arg)
        number, held = self._held[arg.state]
        name = {"value": number}
        if arg.geometry == held:
            return name
        if (
            len(held.shape) != 1
        ):  # Another run may lay a result out in another way, so its order is fixed here.
            order = sorted(range(len(held.shape)), key=held.strides.__getitem__, reverse=True)
            packed = self.add("aten.contiguous.default", self.add("aten.permute.default", name, order))
            name = self.add("aten.view.default", packed, [-1])
            self._held[arg.state] = (
                name["value"],
                Geometry(held.dtype, (torch.Size(held.shape).numel(),), (1,), 0),
            )
        if arg.geometry.dtype.is_complex != held.dtype.is_complex:
            if held.dtype.is_complex:
                name = self.add("aten.view_as_real.default", name)
            else:
                name = self.add("aten.view_as_complex.default", self.add("aten.view.default", name, [-1, 2]))
        elif arg.geometry.dtype != held.dtype:
            name = self.add("aten.view.dtype", name, plainly_spelled(arg.geometry.dtype))
        _, shape, strides, offset = arg.geometry
        return self.add("aten.as_strided.default", name, list(shape), list(strides), offset)

    def call(self, made: Made) -> None:
        args = self.spelled(made.args)
        options = {key: self.spelled(each) for key, each in made.options.items() if key != "pin_memory"}
        first = self.add(str(made.op), *args, results=len(made.results), **options)["value"]
        for place, use in enumerate(made.results):
            if use and use.state not in self._held:
                before = (each.state for each in made.uses if each.state.whole is use.state.whole)
                earlier = next(before, None)
                self._held[use.state] = self._held[earlier] if earlier else (first + place, use.geometry)


def _is_packed(geometry: Geometry) -> bool:
    return geometry.offset == 0 and 0 not in geometry.strides


def recorded(reference: Side, kernel: Side, values: Any) -> Recorded:
    """The kernel's `values`, as the result of the reference's steps."""
    result, tested = dtype_under_test(kernel, values)
    writer = _Writer(reference.inputs)
    for made in reference.calls:
        writer.call(made)
    output = writer.add("aten._to_copy.default", writer.spelled(reference.use), dtype={"torch": result})
    if reference.use.geometry.shape != tuple(values.shape):
        output = writer.add("aten.expand.default", output, list(values.shape))
    return Recorded(
        "reference",
        "",
        tested,
        tuple(each.shape for each in writer.arrays),
        tuple(writer.steps),
        tuple(writer.arrays),
        outputs=(output["value"],),
        results=(Packed.of(to_array(values.to(getattr(torch, result)))),),
    )
