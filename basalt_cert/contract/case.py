"""A case, and the ID from which its inputs can be rebuilt."""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import cast, get_args

from basalt_cert.contract.model import MAX_SCREENED_ELEMENTS, Layout
from basalt_cert.errors import InputError, unknown
from basalt_cert.numerics.draws import Draws
from basalt_cert.numerics.formats import Format, format_name
from basalt_cert.numerics.ops import OPS, Args, Op, Sizes
from basalt_cert.numerics.probes import PROBES, Draft, build_inputs

_ID = re.compile(
    r"([^/]+)/([^/]+)/([^/]+)/((?:\w=\d{1,12},?)+)(\w*)/(\w+)/([\w.]+):?([\w.-]*)/(\d{1,20}|fixed)"
)


@dataclass(frozen=True)
class Case:
    contract: str
    op: Op
    dtype: str
    sizes: Sizes
    variant: str
    layout: Layout
    probe: str
    option: str = ""
    seed: int | None = None  # None for a fixed case, whose inputs are the same in every run

    @cached_property
    def id(self) -> str:
        shape = [f"{axis}={size}" for axis, size in self.sizes.items()]
        seed = "fixed" if self.seed is None else self.seed
        parts = (",".join(filter(None, [*shape, self.variant])), self.layout, self.probe_name, seed)
        return "/".join(map(str, (self.contract, self.op.name, self.dtype, *parts)))

    @property
    def probe_name(self) -> str:
        return f"{self.probe}:{self.option}" if self.option else self.probe

    @property
    def input_format(self) -> Format:
        return self.op.input_format(self.dtype)

    @property
    def result_format(self) -> Format:
        return self.op.result_format(self.dtype, self.variant)

    def inputs(self) -> Args:
        draft = Draft(self.op, self.sizes, self.input_format, self.variant, Draws(self.id), self.option)
        return build_inputs(self.probe, draft)

    def other_inputs(self, number: int) -> Args:
        """Other values of the same kind and shape."""
        return replace(self, seed=(self.seed or 0) + number).inputs()

    def resized(self, axis: str, size: int) -> "Case":
        return replace(self, sizes=self.op.fit({**self.sizes, axis: size}))


def parse_case(text: str) -> Case:
    match = _ID.fullmatch(text.strip())
    if not match:
        raise InputError(f"{text!r} is not a case ID: CONTRACT/op/dtype/sizes/layout/probe/seed")
    contract, op_name, dtype, shape, variant, layout, probe, option, seed = match.groups()
    op = OPS[_one_of("op", op_name, tuple(OPS))]
    dtype = format_name(dtype, op.dtypes)
    sizes = {axis: int(size) for axis, size in re.findall(r"(\w)=(\d+)", shape)}
    if set(sizes) != set(op.friendly) or min(sizes.values()) < 1 or op.fit(sizes) != sizes:
        raise InputError(f"{text!r}: {op.name} needs a valid size for each of {', '.join(op.friendly)}")
    if op.elements(sizes) > MAX_SCREENED_ELEMENTS:
        raise InputError(f"{text!r}: larger than the limit of {MAX_SCREENED_ELEMENTS:,} elements")
    _one_of("probe", probe, tuple(name for name, by_op in PROBES.items() if op.name in by_op))
    _one_of("probe option", option, PROBES[probe][op.name].options)
    _one_of("variant", variant, op.variants(dtype))
    checked_layout = cast(Layout, _one_of("layout", layout, get_args(Layout)))
    number = None if seed == "fixed" else int(seed)
    return Case(contract.upper(), op, dtype, op.fit(sizes), variant, checked_layout, probe, option, number)


def _one_of(kind: str, name: str, known: tuple[str, ...]) -> str:
    if name not in known:
        raise InputError(unknown(kind, name, known))
    return name
