"""What a kernel accepts, as `DOMAIN` in a stack file says it."""

from typing import Any, Literal, TypeAlias, get_args

from msgspec import Struct

from basalt_cert.errors import InputError, unknown
from basalt_cert.ops.axes import MAX_LISTED, Allowed, allowed

Layout: TypeAlias = Literal[
    "dense",
    "transposed",
    "strided",
    "padded",
    "offset",
    "first_transposed",
    "second_transposed",
    "gapped",
    "broadcast",
    "huge",
]
Scalar: TypeAlias = bool | int | float | str | None


class Domain(Struct, frozen=True, omit_defaults=True):
    axes: dict[str, Allowed] = {}
    parameters: dict[str, tuple[Scalar, ...]] = {}
    layouts: tuple[Layout, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.axes or self.parameters or self.layouts)

    def __str__(self) -> str:
        lists: dict[str, Any] = {**self.parameters, **({"layouts": self.layouts} if self.layouts else {})}
        parts = [f"{axis}={limit}" for axis, limit in self.axes.items()]
        return ", ".join(parts + [f"{name}={'|'.join(map(str, values))}" for name, values in lists.items()])


def parse_domain(said: object, axes: tuple[str, ...], parameters: tuple[str, ...]) -> Domain:
    if not isinstance(said, dict):
        raise InputError('must be a dict such as {"N": {"multiple_of": 128}}')
    limits, lists = {}, {}
    for name, value in said.items():
        if name not in (*axes, *parameters, "layouts"):
            raise InputError(unknown("axis or parameter", str(name), [*axes, *parameters, "layouts"]))
        try:
            if name in axes:
                limits[name] = allowed(value, axes)
            else:
                lists[name] = _values(value, get_args(Layout) if name == "layouts" else None)
        except InputError as error:
            raise InputError(f"{name}: {error}") from None
    for axis, limit in limits.items():
        if limit.same_as and limits.get(limit.same_as, Allowed()).same_as:
            raise InputError(f"{axis} is tied to {limit.same_as}, which is itself tied to an axis")
    layouts = lists.pop("layouts", ())
    return Domain(limits, lists, layouts)


def _values(said: object, known: tuple[str, ...] | None) -> tuple[Any, ...]:
    if not isinstance(said, list | tuple) or not 0 < len(said) <= MAX_LISTED:
        raise InputError(f"must be a list of 1 to {MAX_LISTED:,} values")
    for value in said:
        if known and value not in known:
            raise InputError(unknown("layout", str(value), known))
        if value is not None and type(value) not in (bool, int, float, str):
            raise InputError(f"{value!r} is not a number, a string, True, False or None")
    return tuple(said)
