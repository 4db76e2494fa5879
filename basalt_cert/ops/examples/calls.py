"""An example call as a flat function of arrays, which is what the judge and the worker take."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from basalt_cert.errors import InputError
from basalt_cert.numerics.formats import FORMATS, Array
from basalt_cert.ops.examples.trees import Path, kind_of, name_of_path, on_host, walk, with_others

MAX_TENSORS = 512
_WHOLE = ("bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64")


def dtype_of(array: Any) -> str:
    return str(array.dtype).removeprefix("torch.")


@dataclass(frozen=True)
class Altered:
    """Stands for a call's number, where one of the call's `numbers` is to have another value."""

    number: int
    place: int
    value: float


class Call:
    """One set of arguments. An array that stands in it twice is one operand."""

    def __init__(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], parameters: Sequence[inspect.Parameter]
    ) -> None:
        self._value = list(args), dict(kwargs)
        self._defaults = _default_numbers(parameters, len(args))
        names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
        found: dict[int, tuple[str, Any]] = {}
        self._kept, self._devices = list[Any](), list[Any]()
        for (_, key, *rest), leaf in (each for each in walk(self._value) if len(each[0]) > 1):
            if isinstance(key, int):
                key = names[key] if key < len(names) else f"arg{key}"
            if kind_of(leaf) and dtype_of(leaf) in (*FORMATS, *_WHOLE):
                found.setdefault(id(leaf), (_identifier((key, *rest)), leaf))
            elif type(leaf).__name__ == "device":
                self._devices.append(leaf)
            elif type(leaf).__name__ != "Generator":  # Each call gets a copy of one, and so the same draws.
                self._kept.append(leaf)
        if not 0 < len(found) <= MAX_TENSORS:
            raise InputError(f"args and kwargs must hold 1 to {MAX_TENSORS} tensors of real or whole numbers")
        self.names, self.given = map(list, zip(*found.values(), strict=True))
        # Arrays of a second library, such as offsets in NumPy beside tensors, are constants.
        self.kind = min(map(kind_of, self.given), key=["torch", "jax", "cupy", "numpy"].index)
        self._kept += [each for each in self.given if kind_of(each) != self.kind]
        own = [place for place, each in enumerate(self.given) if kind_of(each) == self.kind]
        self.names, self.given = [self.names[n] for n in own], [self.given[n] for n in own]

    @property
    def device(self) -> str:
        """As `--device` takes it."""
        for x in self.given:
            if self.kind == "torch" and x.device.type != "cpu":
                return f"{'' if x.is_cuda else 'torch-'}{x.device.type}:{x.device.index or 0}"
            if self.kind == "cupy":
                return f"cuda:{x.device.id}"
            if self.kind == "jax" and x.device.platform != "cpu":
                return "0"
        return "cpu"

    @cached_property
    def arrays(self) -> list[Array]:
        """Along an axis on which a tensor is only broadcast, its operand has one cell."""
        if self.kind != "torch":
            return list(map(on_host, self.given))
        return [on_host(x[tuple(slice(None if step else 1) for step in x.stride())]) for x in self.given]

    @cached_property
    def numbers(self) -> list[Any]:
        """Those among its arguments and defaults, or one step inside them, as in `betas=(0.9, 0.999)`."""
        args, kwargs = self._value
        leaves = walk((args, self._defaults | kwargs))
        return [leaf for path, leaf in leaves if len(path) <= 3 and type(leaf) in (int, float)]

    def _defaults_with(self, number: float) -> dict[str, Any]:
        """No other is passed, since `jax.jit` would trace such as an axis."""
        return {
            name: each
            for name, each in self._defaults.items()
            if any(leaf is number for _, leaf in walk(each))
        }

    def make(
        self,
        function: Callable[..., Any],
        operands: Sequence[Any],
        is_reference: bool,
        altered: Altered | None = None,
    ) -> Any:
        laid_out = list(operands)
        if self.kind == "torch":
            laid_out = [_like(*pair, is_reference) for pair in zip(operands, self.given, strict=True)]
        devices = [type(each)("cpu") if is_reference else each for each in self._devices]
        (args, kwargs), old, new = self._value, [*self.given, *self._devices], laid_out + devices
        if altered:
            number = self.numbers[altered.place]
            old, new, kwargs = [*old, number], [*new, altered.value], self._defaults_with(number) | kwargs
        args, kwargs = with_others((args, kwargs), old, new, self._kept)
        result = function(*args, **kwargs)
        for operand, copy in zip(operands, laid_out, strict=True):
            if copy is not operand and copy.shape == operand.shape and not operand.requires_grad:
                operand.copy_(copy)  # The kernel may have written to it.
        return result


def _identifier(path: Path) -> str:
    return re.sub(r"\W+", "_", name_of_path(path)).rstrip("_")


def _like(operand: Any, example: Any, is_reference: bool) -> Any:
    """A kernel gets the strides that its callers give it."""
    if operand.shape != example.shape and 0 in example.stride():
        return operand.expand(example.shape)
    if is_reference or example.is_contiguous():
        return operand
    return operand.new_empty_strided(example.shape, example.stride()).copy_(operand)


@dataclass
class Example:
    """Calls by their number. With fixed arguments there is only the first."""

    reference: Callable[..., Any]
    args: object
    kwargs: object = None
    # What `ops_of` has learnt of the reference, and what a kernel's results therefore go through too.
    paths: tuple[Path, ...] = ()  # of the arrays in its result
    absent: tuple[Path, ...] = ()  # where its result has None, and a kernel may have anything
    unordered: tuple[int, ...] = ()  # the results whose order along the last axis is open
    drawing: Callable[[int, bool], AbstractContextManager[object]] = lambda number, is_reference: (
        nullcontext()
    )
    _calls: dict[int, Call] = field(default_factory=dict)

    @property
    def varies(self) -> bool:
        return callable(self.args)

    def call(self, number: int = 0) -> Call:
        if number not in self._calls:
            args = self.args(np.random.default_rng(number)) if callable(self.args) else self.args
            if not isinstance(args, tuple | list):
                raise InputError("args must be a tuple such as (x,), or a function that returns one")
            if not isinstance(self.kwargs or {}, Mapping):
                raise InputError("kwargs must be a dict")
            made = Call(args, self.kwargs or {}, _parameters(self.reference))  # type: ignore[arg-type]
            if number and made.names != self.call().names:
                raise InputError("args must return tensors in the same places each time")
            self._calls = {n: each for n, each in self._calls.items() if n == 0} | {number: made}
        return self._calls[number]

    def raw_result(self, function: Callable[..., Any], flat: Sequence[Any], is_reference: bool) -> Any:
        *operands, last = flat
        number, altered = (last.number, last) if isinstance(last, Altered) else (last, None)
        with self.drawing(number, is_reference):
            return self.call(number).make(function, operands, is_reference, altered)

    def flat(self, function: Callable[..., Any], is_reference: bool = False) -> Callable[..., list[Any]]:
        """It takes the operands and the call's number, and returns the arrays of the result in one order."""

        def flat_function(*flat: Any) -> list[Any]:
            found = results_in(self.raw_result(function, flat, is_reference), flat[0])
            parts = [found.pop(path) for path in self.paths if path in found]
            parts += [
                each
                for path, each in found.items()
                if not any(path[: len(start)] == start for start in self.absent)
            ]
            return _in_order([each for each in parts if each is not None], self.unordered)

        if is_reference:  # An error is then reported at the user's line.
            flat_function.__wrapped__ = function  # type: ignore[attr-defined]
        return flat_function


def results_in(result: Any, like: Any) -> dict[Path, Any]:
    """By path. A lone result has the path of a tuple's first, and whole numbers become arrays."""
    found = {}
    for path, leaf in walk(result if isinstance(result, tuple | list | Mapping) else [result]):
        if isinstance(leaf, int):
            found[path] = (
                like.new_tensor(leaf, dtype=like.long().dtype) if kind_of(like) == "torch" else np.array(leaf)
            )
        elif leaf is None or hasattr(leaf, "ndim"):
            found[path] = leaf
        elif isinstance(leaf, float):
            raise InputError("returns a Python float, whose rounding is not known; return it as a tensor")
    return {(): None} if result is None else found


def _in_order(parts: list[Any], unordered: Sequence[int]) -> list[Any]:
    """The results of an unsorted top-k, by their indices, or with none, by their values."""
    if not unordered or len(parts) <= max(unordered) or len({parts[n].shape for n in unordered}) > 1:
        return parts
    key = min((parts[n] for n in unordered), key=lambda each: each.is_floating_point())
    order = key.argsort(dim=-1, stable=True)
    return [each.gather(-1, order) if n in unordered else each for n, each in enumerate(parts)]


def _parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    with suppress(ValueError, TypeError):
        return list(inspect.signature(getattr(function, "forward", function)).parameters.values())
    return []


def _default_numbers(parameters: Sequence[inspect.Parameter], positional: int) -> dict[str, Any]:
    """Of the parameters that a keyword can still fill, those whose default is a number or a tuple of them."""
    return {
        each.name: each.default
        for place, each in enumerate(parameters)
        if each.kind == each.KEYWORD_ONLY or (each.kind == each.POSITIONAL_OR_KEYWORD and place >= positional)
        if all(
            type(part) in (int, float)
            for part in (each.default if type(each.default) is tuple else [each.default])
        )
    }
