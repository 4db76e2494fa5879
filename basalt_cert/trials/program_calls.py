"""The second source of trials: calls that a program has made. Their own steps are the reference."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from basalt_cert.numerics.declarations import Arithmetic, Behaviour
from basalt_cert.numerics.formats import DTYPES, FLOAT32, FLOAT64, FORMATS, Array, is_real, name_of, wide
from basalt_cert.numerics.spread.rounding import Inputs
from basalt_cert.ops.expected import Expected, any_right_answer
from basalt_cert.ops.model import Op, Trait
from basalt_cert.ops.signature import Kind, Operand
from basalt_cert.ops.users import Definition
from basalt_cert.trials.limits import Expectation, NoExpectation, Standard
from basalt_cert.trials.recorded import Recorded, Step
from basalt_cert.trials.trial import Attempt, Trial, digest_of

SAMPLED_FROM = 1 << 18  # elements in a call's largest tensor
_MOST_STEPS = 150  # of a graph; past that the error rules say nothing, and take long to say it
_POSITIONS = ("aten.argmax", "aten.argmin")


def _expect_position(step: Step, *arrays: Array) -> Expected:
    """Any of the places that tie, as 16-bit logits often do."""
    given = dict(zip(("self", "dim", "keepdim"), step.args, strict=False)) | step.options
    x = arrays[given["self"]["value"]]  # An `out` may come before it.
    values, axis = wide(x) if is_real(x) else x, given.get("dim") if x.ndim else None
    find = np.argmax if "argmax" in step.op else np.argmin
    first = np.asarray(find(values, axis, keepdims=bool(given.get("keepdim"))))
    rows = (values.ravel() if axis is None else np.moveaxis(values, axis, -1)).reshape(first.size, -1)

    def nearest(results: Sequence[Array]) -> Array:
        places = results[0].astype(np.int64).clip(0, rows.shape[1] - 1)
        found, best = (rows[np.arange(len(rows)), each.ravel()] for each in (places, first))
        ties = (found == best) | (found != found)
        return wide(np.where(ties.reshape(first.shape), places, first))

    return any_right_answer(nearest, [np.zeros(first.shape)], ("int64",))


@dataclass(frozen=True)
class ProgramCall:
    id: str
    recorded: Recorded
    definition: Definition | None = None  # the user's reference, of a custom op or a Triton kernel
    is_hostile: bool = False  # Its values were chosen to overflow, or to be NaN.
    seed: None = None

    @cached_property
    def args(self) -> tuple[Array, ...]:
        return tuple(packed.array() for packed in self.recorded.arrays)

    @cached_property
    def places(self) -> list[int]:
        """Of the results that are judged. What a kernel saves for its backward pass is its own affair."""
        call = self.recorded
        if len(call.steps) > 1 or len(call.results) == 1 or self.library != "aten":
            return list(range(len(call.results)))
        from basalt_cert.trials.aten_calls import places_to_judge

        return places_to_judge(call, self.args)

    @property
    def has_form_of_host(self) -> bool:
        """Its results have the shapes and dtypes that PyTorch's own steps give on the host."""
        if self.library != "aten":
            return False
        from basalt_cert.trials.aten_calls import has_form_of_host

        alike = has_form_of_host(self.recorded, self.args)
        return all(alike[place] for place in self.places)

    @property
    def is_everyday(self) -> bool:
        """A mask's -Inf is, and a NaN or a +Inf is not."""
        return all((wide(arg) < np.inf).all() for arg in self.args if is_real(arg))

    @property
    def is_whole(self) -> bool:
        """It takes and gives only integers and booleans."""
        return not any(each.dtype in FORMATS for each in (*self.recorded.arrays, *self.recorded.results))

    @property
    def library(self) -> str:
        """Whose op its first step is, such as aten or onnx."""
        return self.recorded.steps[0].op.partition(".")[0] if self.recorded.steps else "aten"

    def _reference(self) -> tuple[Callable[..., list[Any]], str]:
        """With the kind of arrays that it takes."""
        call = self.recorded
        if self.library == "onnx":
            from basalt_cert.trials import onnx_calls

            return onnx_calls.reference_of(call), "numpy"
        from basalt_cert.trials import aten_calls

        if self.library in ("aten", "prims", "prim"):
            return aten_calls.reference_of(call, [call.outputs[place] for place in self.places]), "torch"
        if not self.definition:
            name = call.op.rpartition(".")[2]
            raise NoExpectation(
                f"it has no reference; define a PyTorch function {name} under @op() in a file, and give --ops"
            )
        arrays = "numpy" if self.definition.inputs and self.definition.arrays == "numpy" else "torch"
        return aten_calls.own_reference(call, self.definition.reference), arrays

    @cached_property
    def op(self) -> Op:
        call, (reference, arrays) = self.recorded, self._reference()
        kinds = (Kind.REAL if is_real(arg) else Kind.WHOLE for arg in self.args)
        is_graph = len(call.steps) > 1
        return Op(
            call.op,
            tuple(Operand(f"number {place + 1}", kind) for place, kind in enumerate(kinds)),
            reference,
            friendly={},
            roles=(),
            arrays=arrays,
            traits=frozenset([Trait.FUSES] if is_graph else []),
            is_users=True,
            expect=partial(_expect_position, call.steps[0])
            if call.op in _POSITIONS and not is_graph
            else None,
            holds_tensors=is_graph or self.library != "aten",
            by_replays=self.library == "onnx"
            or len(call.steps) > _MOST_STEPS
            or (is_graph and self.is_large),
        )

    @cached_property
    def is_large(self) -> bool:
        arrays = (*self.recorded.arrays, *self.recorded.results)
        return max(int(np.prod(each.shape)) for each in arrays) > SAMPLED_FROM

    def standard(self, behaviour: Behaviour) -> Standard:
        dtypes = {name_of(arg.dtype) for arg in self.args if is_real(arg)}
        tested = FORMATS[self.recorded.dtype] if self.recorded.dtype in DTYPES else FLOAT32
        if dtypes == {FLOAT64.name} and self.recorded.dtype in (FLOAT64.name, "complex128"):
            tested = FLOAT64
        return Standard(
            self.op, Arithmetic(tested, behaviour), inputs=Inputs.HOSTILE if self.is_hostile else Inputs.REAL
        )

    @np.errstate(all="ignore")
    def trial(self) -> Trial:
        """Raises `NoExpectation`, with the reason why it cannot be judged."""
        if self.recorded.obstacle:
            raise NoExpectation(self.recorded.obstacle)
        if not self.recorded.results:
            raise NoExpectation("its results are empty")
        standard = self.standard(Behaviour())
        expected = Expectation(()) if self.is_large else standard.expectation(self.args)
        # A cast is never blunt, though one of -Inf to a whole number, as T5 makes, may give anything.
        is_sharp = (
            self.is_large or self.recorded.op == "aten._to_copy" or standard.is_sharp(expected, self.args)
        )
        return Trial((Attempt(self.args),), (expected,), is_sharp, digest=digest_of(self.args))
