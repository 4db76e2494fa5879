"""A case, and the ID from which its inputs can be rebuilt."""

import ast
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, cast, get_args

import numpy as np

from basalt_cert.contract.model import MAX_SCREENED_ELEMENTS
from basalt_cert.contract.probes import probe_for, probe_names
from basalt_cert.errors import InputError, unknown
from basalt_cert.numerics.draws import Draws
from basalt_cert.numerics.formats import Format, format_name
from basalt_cert.ops.axes import Sizes
from basalt_cert.ops.catalogue import Catalogue
from basalt_cert.ops.domain import Layout
from basalt_cert.ops.drafts import Draft, Probe, build_inputs
from basalt_cert.ops.model import Args, Op, Variant

_EVERYDAY_PROBES = ("exact.", "cancelling", "colliding", "constant", "crowded", "moderate", "ties")
_ID = re.compile(r"([^/]+)/([^/]+)/([^/]+)/([^/]*)/(\w+)/([\w.]+):?([\w.-]*)/(\d{1,20}|fixed)")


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
        probe = f"{self.probe}:{self.option}" if self.option else self.probe
        parts = (",".join(filter(None, [*shape, self.variant])), self.layout, probe, seed)
        return "/".join(map(str, (self.contract, self.op.name, self.dtype, *parts)))

    @property
    def input_format(self) -> Format:
        return self.op.input_format(self.dtype)

    @property
    def filler(self) -> Probe:
        found = probe_for(self.op, self.probe)
        assert found
        return found

    @property
    def is_empty(self) -> bool:
        return 0 in self.sizes.values()

    @property
    def is_everyday(self) -> bool:
        """Its values are neither special nor extreme, and its indices are in range."""
        if self.is_empty:
            return False
        return self.filler.ordinary or self.probe == "negative" or self.probe.startswith(_EVERYDAY_PROBES)

    @property
    def parameters(self) -> Variant:
        """A kernel's domain may name values that the op itself does not try, so the label is read too."""
        known = self.op.variants(self.dtype)
        if self.variant in known:
            return known[self.variant]
        return {
            name: _literal(text)
            for name, _, text in (each.partition("=") for each in self.variant.split(","))
        }

    def draft(self) -> Draft:
        return Draft(self.op, self.sizes, self.input_format, self.parameters, Draws(self.id), self.option)

    def inputs(self) -> Args:
        first, *others = build_inputs(self.filler, self.draft())
        if self.layout == "broadcast" and np.ndim(first) > 1:
            first = np.repeat(first[:1], len(first), 0)
        return first, *others

    def other_inputs(self, number: int) -> Args:
        """Other values of the same kind and shape."""
        return replace(self, seed=(self.seed or 0) + number).inputs()


def _literal(text: str) -> Any:
    with suppress(ValueError, SyntaxError):
        return ast.literal_eval(text)
    return text


def friendly_case(label: str, op: Op, dtype: str) -> Case:
    return Case(label, op, dtype, op.friendly, next(iter(op.variants(dtype))), "dense", "normal")


def parse_case(text: str, catalogue: Catalogue) -> Case:
    match = _ID.fullmatch(text.strip())
    if not match:
        raise InputError(f"{text!r} is not a case ID: CONTRACT/op/dtype/sizes/layout/probe/seed")
    contract, op_name, dtype, shape, layout, probe, option, seed = match.groups()
    op = catalogue[_one_of("op", op_name, tuple(catalogue))]
    dtype, items = format_name(dtype, op.dtypes), shape.split(",")
    given = dict(item.partition("=")[::2] for item in items[: len(op.friendly)])
    sizes = {axis: int(size) for axis, size in given.items() if re.fullmatch(r"0|[1-9]\d{0,11}", size)}
    if set(sizes) != set(op.friendly) or op.fit(sizes) != sizes:
        raise InputError(f"{text!r}: {op.name} needs a valid size for each of {', '.join(op.friendly)}")
    if op.elements(sizes) > MAX_SCREENED_ELEMENTS and sizes != op.given_sizes:
        raise InputError(f"{text!r}: larger than the limit of {MAX_SCREENED_ELEMENTS:,} elements")
    _one_of("probe", probe, tuple(name for name in probe_names(catalogue) if probe_for(op, name)))
    variant, number = ",".join(items[len(op.friendly) :]), None if seed == "fixed" else int(seed)
    checked_layout = cast(Layout, _one_of("layout", layout, get_args(Layout)))
    case = Case(contract.upper(), op, dtype, op.fit(sizes), variant, checked_layout, probe, option, number)
    _one_of("probe option", option, tuple(case.filler.options(op)))
    if op.own_variants or not case.parameters.keys() <= {
        operand.name for operand in op.operands if operand.values
    }:
        _one_of("variant", variant, tuple(op.variants(dtype)))
    if not op.suits(case.sizes, case.parameters):
        raise InputError(f"{text!r}: the parameters do not suit these sizes")
    return case


def _one_of(kind: str, name: str, known: tuple[str, ...]) -> str:
    if name not in known:
        raise InputError(unknown(kind, name, known))
    return name
