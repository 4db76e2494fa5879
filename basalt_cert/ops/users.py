"""A user's own ops: the decorator `@op`, and files of such definitions."""

import inspect
import re
import traceback
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar

from basalt_cert.errors import InputError, describe, unknown
from basalt_cert.numerics.bounded.value import IsRandom, NoRule
from basalt_cert.numerics.formats import DTYPES, FLOAT32, FORMATS, OPTIONAL_DTYPES
from basalt_cert.ops.axes import allowed
from basalt_cert.ops.drafts import Draft
from basalt_cert.ops.examples.calls import Example
from basalt_cert.ops.examples.definition import op_of_example
from basalt_cert.ops.inference import inferred, sample, with_way_to_judge
from basalt_cert.ops.model import Op
from basalt_cert.ops.references import ReferenceHung
from basalt_cert.ops.signature import Kind, Operand, axes_of, parse_inputs
from basalt_cert.user_files import run_file

Reference = TypeVar("Reference", bound=Callable[..., Any])
REFERENCE_ARRAYS = ("numpy", "torch", "jax")
MAX_OPS = 200  # in one file
_MARK = "_kcert_definition"


@dataclass(frozen=True)
class Definition:
    """As it was written. Nothing is checked until it is used, so that importing the file costs nothing."""

    reference: Callable[..., Any]
    inputs: object
    arrays: object = "numpy"
    sizes: object = None
    args: object = None
    kwargs: object = None

    @property
    def name(self) -> str:
        name = getattr(self.reference, "__name__", type(self.reference).__name__)
        return name if name.isidentifier() else "reference"

    @property
    def is_described(self) -> bool:
        """One with no signature and no example serves only to judge a program's calls."""
        return any(each is not None for each in (self.inputs, self.sizes, self.args, self.kwargs))

    def example(self) -> Example:
        return Example(self.reference, () if self.args is None else self.args, self.kwargs)


def op(
    *,
    inputs: Mapping[str, object] | None = None,
    arrays: str = "numpy",
    sizes: Mapping[str, object] | None = None,
    args: Sequence[Any] | Callable[[Any], Sequence[Any]] | None = None,
    kwargs: Mapping[str, Any] | None = None,
) -> Callable[[Reference], Reference]:
    """Define an op by its reference function, which stays callable.

    Give either a signature as `inputs`, or an example as `args` and `kwargs`. See docs/own-ops.md.
    """

    def mark(reference: Reference) -> Reference:
        setattr(reference, _MARK, Definition(reference, inputs, arrays, sizes, args, kwargs))
        return reference

    return mark


def definition_of(reference: object) -> Definition | None:
    found = getattr(reference, _MARK, None)
    return found if isinstance(found, Definition) else None


def ops_in_file(path: Path, taken: Container[str] = ()) -> list[Op]:
    file = run_file(path)
    names = file.names
    definitions = list({id(found): found for found in map(definition_of, names.values()) if found}.values())
    if not definitions and "Model" in names:
        from basalt_cert.ops.problems import op_of

        name = re.sub(r"[^\w-]", "_", path.stem)
        return [op_of(file, f"{name}_problem" if name in taken else name)]
    if not definitions:
        raise InputError(f"{path}, line 1: defines no op; put @op(inputs={{...}}) on a reference function")
    if len(definitions) > MAX_OPS:
        raise InputError(f"{path}: defines more ops than the limit of {MAX_OPS}")
    found = [each for definition in definitions if definition.is_described for each in ops_of(definition)]
    return [replace(each, examples_file=str(file.path)) if each.example else each for each in found]


def definitions_in(paths: Sequence[str]) -> dict[str, Definition]:
    found = (definition_of(each) for path in paths for each in run_file(Path(path)).names.values())
    return {each.name: each for each in found if each}


def place_of(reference: Callable[..., Any], error: BaseException | None = None) -> str:
    """The line of the user's file at which it went wrong, or else the line that defines the function."""
    code = getattr(inspect.unwrap(reference), "__code__", None)
    if code is None:
        return "the reference"
    frames = traceback.extract_tb(error.__traceback__) if error else []
    lines = [frame.lineno for frame in frames if frame.filename == code.co_filename]
    return f"{code.co_filename}, line {lines[-1] if lines else code.co_firstlineno}"


@contextmanager
def blaming(name: str, reference: Callable[..., Any]) -> Iterator[None]:
    """Whatever goes wrong inside is the reference's fault, and is reported with its file and line."""
    try:
        yield
    except ReferenceHung as error:
        raise InputError(f"{place_of(reference, error)}: {error}") from error
    except IsRandom as error:
        raise InputError(f"{place_of(reference, error)}: {name}: is random: it calls {error}") from error
    except NoRule as error:
        raise InputError(
            f"{place_of(reference, error)}: {name}: there is no error rule for {error}"
        ) from error
    except InputError as error:
        raise InputError(f"{place_of(reference)}: {name}: {error}") from error
    except (Exception, SystemExit) as error:
        raise InputError(
            f"{place_of(reference, error)}: {name}: the reference raised {describe(error)}"
        ) from error


def ops_of(definition: Definition, name: str = "") -> list[Op]:
    """The op, and its backward pass where PyTorch can differentiate the reference."""
    name = name or definition.name
    with blaming(name, definition.reference):
        forward = _forward(definition, name)
    if forward.writes:
        return [forward]
    try:
        return [forward, *(_backward(forward) if forward.arrays == "torch" else ())]
    except NoRule as missing:
        return [
            replace(
                forward,
                remark=f"The gradient of {name} is not checked: there is no error rule for {missing}.",
            )
        ]
    except Exception:  # A reference need not be differentiable.
        return [forward]


def _forward(definition: Definition, name: str) -> Op:
    if definition.args is None and definition.kwargs is None:
        return inferred(from_signature(definition, name))
    if definition.inputs is not None or definition.sizes is not None:
        raise InputError("give either inputs and sizes, or args and kwargs")
    return op_of_example(definition.example(), name)


def from_signature(definition: Definition, name: str) -> Op:
    operands = _in_order_of_call(definition.reference, parse_inputs(definition.inputs))
    arrays, axes, sizes = str(definition.arrays).lower(), axes_of(operands), definition.sizes or {}
    if arrays not in REFERENCE_ARRAYS:
        raise InputError(unknown("kind of arrays", arrays, REFERENCE_ARRAYS))
    reference = definition.reference
    if arrays == "jax":
        from basalt_cert.ops.jax_references import on_numpy

        reference, arrays = on_numpy(reference), "numpy"
    if not isinstance(sizes, Mapping):
        raise InputError('sizes must be a dict such as {"D": [64, 128]}')
    for axis in sizes.keys() - set(axes):
        raise InputError(f"sizes: {unknown('axis', str(axis), axes)}")
    reals = [operand.dtype for operand in operands if operand.kind == Kind.REAL]
    narrowest = min(
        (FORMATS[dtype] for dtype in reals if dtype in DTYPES), key=lambda f: f.bits, default=FLOAT32
    )
    return Op(
        name,
        operands,
        reference,
        friendly={},
        roles=(),
        arrays=arrays,
        dtypes=(narrowest.name,) if all(reals) else DTYPES + OPTIONAL_DTYPES,
        allowed={axis: allowed(said, axes) for axis, said in sizes.items()},
        is_users=True,
        holds_tensors=arrays == "torch",
    )


def _in_order_of_call(reference: Callable[..., Any], operands: Sequence[Operand]) -> tuple[Operand, ...]:
    """Kernels are called by position, so the order is that of the reference's parameters."""
    names = [operand.name for operand in operands]
    try:
        signature = inspect.signature(reference)
    except ValueError:  # A built-in with no signature to check.
        return tuple(operands)
    parameters = list(signature.parameters.values())[: len(names)]
    wanted = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    try:
        signature.bind(*names)
    except TypeError as error:
        raise InputError(f"inputs names ({', '.join(names)}), but the function takes {signature}") from error
    if len(wanted) < len(names):
        return tuple(operands)
    for name in (name for name in names if name not in wanted):
        raise InputError(f"inputs: {unknown('parameter', name, wanted)}")
    return tuple(sorted(operands, key=lambda operand: wanted.index(operand.name)))


def _backward(forward: Op) -> list[Op]:
    from basalt_cert.ops.torch_references import gradient_flow

    @lru_cache(256)
    def results(sizes: tuple[tuple[str, int], ...], variant: tuple[tuple[str, Any], ...], dtype: str) -> Any:
        return gradient_flow(forward, sample(forward, dict(sizes), dict(variant), dtype))[1]

    def gradient(place: int) -> Callable[[Draft], Any]:
        """Its shape is that of a result, which only a run of the reference tells."""

        def draw(draft: Draft) -> Any:
            found = results(tuple(draft.sizes.items()), tuple(draft.variant.items()), draft.format.name)
            shape, dtype = found[place]
            return FORMATS[dtype].store(draft.draws.normal(shape))

        return draw

    reached, taking = gradient_flow(forward, sample(forward, forward.friendly))
    if not reached:
        return []
    gradients = [Operand(f"dy{n or ''}", Kind.GRADIENT, draw=gradient(n)) for n in range(len(taking))]
    backward = replace(
        forward,
        name=f"{forward.name}_backward",
        operands=(*forward.operands, *gradients),
        summed="",
        batch="",
        homogeneous={},
        forward=forward,
        differentiated=tuple(reached),
    )
    return [with_way_to_judge(backward, forward.friendly)]
