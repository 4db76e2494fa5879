"""Vendor profiles: who made a device, and what a maker's own documents declare."""

import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct

from basalt_cert.devices.model import Device
from basalt_cert.errors import InputError, unknown
from basalt_cert.files import read_toml
from basalt_cert.home import shipped_dir
from basalt_cert.numerics.declarations import Declaration, declared_value
from basalt_cert.numerics.formats import format_name
from basalt_cert.numerics.ops import OPS

FALLBACK = "fallback"


class Cited(Struct, frozen=True, forbid_unknown_fields=True):
    stacks: Annotated[tuple[str, ...], Meta(min_length=1)]  # `torch` covers its modes; `torch:compile` one
    key: str
    value: str
    source: Annotated[str, Meta(min_length=12)]
    ops: tuple[str, ...] = ()
    dtypes: tuple[str, ...] = ()
    backends: tuple[str, ...] = ()


class TileLimits(Struct, frozen=True, forbid_unknown_fields=True):
    """What one core of a tiled accelerator can hold and multiply. Sizes in bytes are per partition."""

    partitions: int
    sbuf_bytes: int
    psum_bytes: int
    psum_banks: int
    stationary_free: int
    moving_free: int
    vector_transpose: int
    bn_stats_free: int
    index_bits: int
    generation: int
    source: Annotated[str, Meta(min_length=12)]


class ProfileFile(Struct, frozen=True, forbid_unknown_fields=True):
    name: str
    makers: tuple[str, ...] = ()  # words by which drivers name this maker of silicon
    stacks: tuple[str, ...] = ()  # the stacks of a framework
    environment: tuple[str, ...] = ()  # variables that change the arithmetic
    declaration: tuple[Cited, ...] = ()
    limits: dict[str, TileLimits] = {}  # by target, for the NKI prover


@dataclass(frozen=True)
class Profile:
    file: str
    digest: str
    says: ProfileFile


def load_profile(path: Path) -> Profile:
    says, digest = read_toml(path, ProfileFile)
    for number, cited in enumerate(says.declaration):
        try:
            _as_declaration(cited)
        except InputError as error:
            raise InputError(f"{path}: declaration[{number}]: {error}") from error
    return Profile(path.stem, digest, says)


def _as_declaration(cited: Cited) -> Declaration:
    for op in cited.ops:
        if op not in OPS:
            raise InputError(unknown("op", op, OPS))
    dtypes = tuple(map(format_name, cited.dtypes))
    return Declaration(cited.key, declared_value(cited.key, cited.value), cited.source, cited.ops, dtypes)


@cache
def shipped_profiles() -> dict[str, Profile]:
    return {path.stem: load_profile(path) for path in sorted(shipped_dir("vendors").glob("*.toml"))}


def silicon_profile(device: Device) -> Profile:
    """By the maker's name and then the device's. PoCL gives Intel's numeric vendor ID on any x86."""
    for text in (device.maker, device.name):
        for profile in shipped_profiles().values():
            if any(re.search(rf"\b{re.escape(word)}\b", text, re.IGNORECASE) for word in profile.says.makers):
                return profile
    return shipped_profiles()[FALLBACK]


def vendor_of(device: Device) -> str:
    profile = silicon_profile(device)
    return device.maker if profile.file == FALLBACK and device.maker else profile.says.name


def profiles_for(device: Device, stack: str) -> list[Profile]:
    frameworks = [p for p in shipped_profiles().values() if stack.partition(":")[0] in p.says.stacks]
    return [silicon_profile(device), *frameworks]


def cited_declarations(device: Device, stack: str) -> list[Declaration]:
    return [
        _as_declaration(cited)
        for profile in profiles_for(device, stack)
        for cited in profile.says.declaration
        if {stack, stack.partition(":")[0]} & set(cited.stacks)
        and (not cited.backends or device.id.partition(":")[0] in cited.backends)
    ]
