"""A user's kernels as a stack: ops by name, and the settings ARRAYS, DTYPES, DECLARES and SCHEDULES."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from difflib import get_close_matches
from importlib import import_module
from typing import Any

from basalt_cert.devices.model import Device
from basalt_cert.errors import InputError, describe, unknown
from basalt_cert.numerics.declarations import CHOICES, Declaration, declared_value
from basalt_cert.numerics.formats import format_name
from basalt_cert.numerics.ops import OPS
from basalt_cert.stacks.catalogue import ARRAY_KINDS, STACKS
from basalt_cert.stacks.model import Memory, Stack

SETTINGS = ("ARRAYS", "DTYPES", "DECLARES", "SCHEDULES")

Ops = dict[str, Callable[..., Any]]


class SettingError(InputError):
    def __init__(self, name: str, problem: object) -> None:
        super().__init__(f"{name}: {problem}")
        self.name = name


def own_stack(names: Mapping[str, Any], device: Device, source: str) -> Stack:
    """`source` says where the declarations come from."""

    @contextmanager
    def reading(name: str, default: object = None) -> Iterator[Any]:
        try:
            yield names.get(name, default)
        except InputError as error:
            raise SettingError(name, error) from error

    _refuse_misspelt_settings(names)
    ops = {name: names[name] for name in OPS if name in names}
    for name in ops:
        with reading(name) as function:
            _check_arity(name, function)
    with reading("DTYPES", "float32") as dtypes:
        formats = tuple(format_name(getattr(dtype, "__name__", str(dtype))) for dtype in _listed(dtypes))
    with reading("DECLARES", {}) as declares:
        declarations = tuple(_declarations(declares, source))
    with reading("SCHEDULES") as schedules:
        by_op = _schedules(schedules, ops)
    with reading("ARRAYS", "numpy") as arrays:
        kind = str(arrays).lower()
        memory = _memory(kind, device)
    return Stack(memory, _gradients(ops, memory) | ops, formats, {}, declarations, by_op, arrays=kind)


def _refuse_misspelt_settings(names: Mapping[str, Any]) -> None:
    """One would be ignored in silence, and the kernels judged by the wrong rules."""
    absent = [setting for setting in SETTINGS if setting not in names]
    for name, value in names.items():
        if name in SETTINGS or not name.isupper():
            continue
        for near in get_close_matches(name, absent, cutoff=0.7):
            plausible = isinstance(value, dict) if near == "DECLARES" else isinstance(value, list | tuple)
            if (near == "ARRAYS" and isinstance(value, str) and value in ARRAY_KINDS) or (
                near in ("DECLARES", "DTYPES") and plausible and name[:3] == near[:3]
            ):
                raise SettingError(name, unknown("setting", name, [near]))


def _check_arity(name: str, function: Any) -> None:
    operands = [operand.name for operand in OPS[name].operands]
    try:
        inspect.signature(function).bind(*operands)
    except TypeError as error:
        raise InputError(f"must be callable as {name}({', '.join(operands)}): {error}") from error
    except ValueError:  # A built-in with no signature to check.
        pass


def _memory(kind: str, device: Device) -> Memory:
    if kind not in ARRAY_KINDS:
        raise InputError(unknown("kind of arrays", kind, ARRAY_KINDS))
    entry = STACKS[kind]
    if not entry.installed():
        raise InputError(f"{kind} is not installed: {entry.install}")
    if not entry.runs_on_host and device.backend not in entry.backends:
        needed = entry.backends[0]
        raise InputError(
            f"{kind} arrays need a device of kind {needed}, not {device.id}; see `kcert devices`"
        )
    memory: Memory = import_module(f"basalt_cert.stacks.{entry.module}").memory_on(device)
    return memory


def _gradients(ops: Ops, memory: Memory) -> Ops:
    def where_possible(backward: Callable[..., Any]) -> Callable[..., Any]:
        def differentiated(*args: Any) -> Any:
            try:
                return backward(*args)
            except Exception as error:  # A kernel need not be differentiable: a Triton one is not.
                raise NotImplementedError(f"it cannot be differentiated: {describe(error)}") from error

        return differentiated

    backwards = {
        op.name: memory.backward(ops[op.backward_of]) for op in OPS.values() if op.backward_of in ops
    }
    return {name: where_possible(backward) for name, backward in backwards.items() if backward}


def _listed(value: object) -> list[Any]:
    items = list(value) if isinstance(value, list | tuple | set | dict) else [value]
    if not items:
        raise InputError("is empty")
    return items


def _declarations(declares: object, source: str) -> Iterator[Declaration]:
    if not isinstance(declares, dict):
        raise InputError('must be a dict such as {"subnormals": "flush"}')
    for key, value in declares.items():
        if not isinstance(value, dict):
            yield Declaration(str(key), declared_value(str(key), value), source)
            continue
        op, _, dtype = str(key).partition(".")
        if op not in OPS:
            raise InputError(f"{key} takes a value, not a dict" if op in CHOICES else unknown("op", op, OPS))
        dtypes = (format_name(dtype),) if dtype else ()
        ops = (op, *(other.name for other in OPS.values() if other.backward_of == op))
        for inner, said in value.items():
            yield Declaration(str(inner), declared_value(str(inner), said), source, ops, dtypes)


def _schedules(schedules: object, ops: Ops) -> dict[str, tuple[str, ...]]:
    if schedules is None:
        return {}
    names = tuple(_listed(schedules))
    if not all(name and isinstance(name, str) for name in names):
        raise InputError('must be a list of names such as ["tile16", "tile32"]')
    taking = [op for op, function in ops.items() if _takes_schedule(function)]
    if not taking:
        raise InputError(
            "no op has a parameter `schedule`; write for instance def matmul(a, b, schedule=None)"
        )
    return dict.fromkeys(taking, names)


def _takes_schedule(function: Callable[..., Any]) -> bool:
    try:
        return "schedule" in inspect.signature(function).parameters
    except ValueError:
        return False
