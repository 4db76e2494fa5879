"""A user's kernels as a stack: ops by name, and the settings that a stack file may have."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from difflib import get_close_matches
from importlib import import_module
from typing import Any

from basalt_cert.devices.model import Device
from basalt_cert.errors import InputError, unknown
from basalt_cert.numerics.declarations import CHOICES, Declaration, declared_value
from basalt_cert.numerics.formats import format_name
from basalt_cert.ops.domain import Domain, parse_domain
from basalt_cert.stacks.libraries import libraries
from basalt_cert.stacks.model import Form, Forms, Kernel, Memory, Stack, gradients

SETTINGS = ("ARRAYS", "DTYPES", "DECLARES", "SCHEDULES", "OFFERS", "DOMAIN")
Ops = dict[str, Kernel]


class SettingError(InputError):
    def __init__(self, name: str, problem: object) -> None:
        super().__init__(f"{name}: {problem}")
        self.name = name


def own_stack(names: Mapping[str, Any], device: Device, forms: Forms, source: str) -> Stack:
    """`names` must have OFFERS. `source` says where the declarations come from."""

    @contextmanager
    def reading(name: str, default: object = None) -> Iterator[Any]:
        try:
            yield names.get(name, default)
        except InputError as error:
            raise SettingError(name, error) from error

    _refuse_misspelt_settings(names)
    with reading("OFFERS") as offers:
        ops = {name: _offered(name, names, forms) for name in _listed(offers)}
    for name in ops:
        with reading(name) as function:
            _check_arity(name, function, forms[name])
    with reading("DTYPES", "float32") as dtypes:
        formats = tuple(format_name(getattr(dtype, "__name__", str(dtype))) for dtype in _listed(dtypes))
    with reading("DECLARES", {}) as declares:
        declarations = tuple(_declarations(declares, source, forms))
    with reading("SCHEDULES") as schedules:
        by_op = _schedules(schedules, ops)
    with reading("DOMAIN", {}) as domain:
        domains = _domains(domain, ops, forms)
    with reading("ARRAYS", "numpy") as arrays:
        kind = str(arrays).lower()
        memory = _memory(kind, device)
    derived = gradients(ops, memory.backward, forms)
    return Stack(memory, derived | ops, formats, {}, declarations, by_op, domains=domains, arrays=kind)


def _array_kinds() -> list[str]:
    return [name for name, library in libraries().items() if library.has_arrays]


def _offered(name: object, names: Mapping[str, Any], forms: Forms) -> Kernel:
    if not isinstance(name, str) or name not in forms:
        raise InputError(unknown("op", str(name), forms))
    if not callable(kernel := names.get(name)):
        raise InputError(f"{name!r} is offered, but the file defines no function of that name")
    return kernel  # type: ignore[no-any-return]


def _domains(said: object, ops: Ops, forms: Forms) -> dict[str, Domain]:
    if not isinstance(said, dict):
        raise InputError('must be a dict such as {"softmax": {"N": {"multiple_of": 128}}}')
    domains = {}
    for name, limits in said.items():
        if name not in ops:
            raise InputError(unknown("offered op", str(name), ops))
        try:
            domains[name] = parse_domain(limits, forms[name].axes, forms[name].parameters)
        except InputError as error:
            raise InputError(f"{name}: {error}") from None
    return {name: domains[form.forward] for name, form in forms.items() if form.forward in domains} | domains


def _refuse_misspelt_settings(names: Mapping[str, Any]) -> None:
    """One would be ignored in silence, and the kernels judged by the wrong rules."""
    absent = [setting for setting in SETTINGS if setting not in names]
    for name, value in names.items():
        if name in SETTINGS or not name.isupper():
            continue
        for near in get_close_matches(name, absent, cutoff=0.7):
            plausible = isinstance(value, dict) if near == "DECLARES" else isinstance(value, list | tuple)
            if (near == "ARRAYS" and isinstance(value, str) and value in _array_kinds()) or (
                near in ("DECLARES", "DTYPES") and plausible and name[:3] == near[:3]
            ):
                raise SettingError(name, unknown("setting", name, [near]))


def _check_arity(name: str, function: Any, form: Form) -> None:
    operands = form.operands
    try:
        inspect.signature(function).bind(*operands)
    except TypeError as error:
        raise InputError(
            f"must be callable as {name}({', '.join(operands)}): {error}; "
            "if it is only a helper, list the file's ops in OFFERS"
        ) from error
    except ValueError:  # A built-in with no signature to check.
        pass


def _memory(kind: str, device: Device) -> Memory:
    if kind not in _array_kinds():
        raise InputError(unknown("kind of arrays", kind, _array_kinds()))
    entry = libraries()[kind]
    if not entry.installed():
        raise InputError(f"{kind} is not installed: {entry.install}")
    if problem := entry.why_too_old():
        raise InputError(problem)
    if device.backend in entry.backends and not entry.reaches(device):
        raise InputError(
            f"this build of {kind} does not reach {device.id}; give --device cpu, or install one that does"
        )
    if not entry.runs_on_host and device.backend not in entry.backends:
        needed = entry.backends[0]
        raise InputError(
            f"{kind} arrays need a device of kind {needed}, not {device.id}; see `kcert devices`"
        )
    memory: Memory = import_module(entry.module).memory_on(device)
    return memory


def _listed(value: object) -> list[Any]:
    items = list(value) if isinstance(value, list | tuple | set | dict) else [value]
    if not items:
        raise InputError("is empty")
    return items


def _declarations(declares: object, source: str, forms: Forms) -> Iterator[Declaration]:
    if not isinstance(declares, dict):
        raise InputError('must be a dict such as {"subnormals": "flush"}')
    for key, value in declares.items():
        if not isinstance(value, dict) or key == "ulps":
            yield Declaration(str(key), declared_value(str(key), value), source)
            continue
        if key == "backward":
            said = ((str(inner), declared_value(str(inner), each)) for inner, each in value.items())
            yield from (Declaration(*pair, source, ("*_backward",)) for pair in said)
            continue
        op, _, dtype = str(key).partition(".")
        if op not in forms:
            raise InputError(
                f"{key} takes a value, not a dict" if op in CHOICES else unknown("op", op, forms)
            )
        dtypes = (format_name(dtype),) if dtype else ()
        ops = (op, *(name for name, form in forms.items() if form.forward == op))
        for inner, each in value.items():
            declared = Declaration(str(inner), declared_value(str(inner), each), source, ops, dtypes)
            for name in declared.value.split(",") if inner == "overwrites" else ():
                if name not in forms[op].operands:
                    raise InputError(unknown(f"input of {op}", name, forms[op].operands))
            yield declared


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


def _takes_schedule(function: Kernel) -> bool:
    try:
        return "schedule" in inspect.signature(function).parameters
    except ValueError:
        return False
