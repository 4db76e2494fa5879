"""Vendor profiles: who made a device, and what a maker's own documents declare."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache
from importlib.metadata import distributions
from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct
from packaging.specifiers import InvalidSpecifier, SpecifierSet

from basalt_cert.devices.model import Device
from basalt_cert.errors import InputError
from basalt_cert.files import read_toml
from basalt_cert.home import shipped_dir
from basalt_cert.numerics.declarations import Declaration, declared_value
from basalt_cert.numerics.formats import format_name

FALLBACK = "fallback"


class Cited(Struct, frozen=True, forbid_unknown_fields=True):
    stacks: Annotated[tuple[str, ...], Meta(min_length=1)]  # `torch` covers its modes; `torch:compile` one
    key: str
    value: str
    source: Annotated[str, Meta(min_length=12)]
    ops: tuple[str, ...] = ()  # patterns, such as "conv*"
    dtypes: tuple[str, ...] = ()
    sizes: dict[str, int] = {}
    backends: tuple[str, ...] = ()
    vendors: tuple[str, ...] = ()  # of the silicon, by their profiles' names
    architectures: tuple[str, ...] = ()  # patterns, such as "sm_9?" or "gfx90a*"
    versions: dict[str, str] = {}  # of libraries, such as torch = ">=2.7"

    def applies(self, device: Device, stack: str, versions: Mapping[str, str]) -> bool:
        architecture = device.details.get("architecture", "")
        return all(
            (
                {stack, stack.partition(":")[0]} & set(self.stacks),
                not self.backends or {each.partition(":")[0] for each in device.ids} & set(self.backends),
                not self.vendors or vendor_of(device) in self.vendors,
                not self.architectures or any(fnmatchcase(architecture, each) for each in self.architectures),
                *(
                    _is_among(_version(library, versions), wanted)
                    for library, wanted in self.versions.items()
                ),
            )
        )


def _version(library: str, known: Mapping[str, str]) -> str:
    """As the stack gives it, or else as installed, since no stack names a compiler underneath it."""
    return known.get(library) or next((found.version for found in distributions(name=library)), "")


def _is_among(version: str, wanted: str) -> bool:
    number = re.match(r"\d+(\.\d+)*", version)
    return bool(number and number[0] in SpecifierSet(wanted))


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
    try:
        _ = [SpecifierSet(wanted) for wanted in cited.versions.values()]
    except InvalidSpecifier as error:
        raise InputError(f'versions: {error}; write it like ">=2.7,<3"') from error
    dtypes = tuple(map(format_name, cited.dtypes))
    value = declared_value(cited.key, cited.value)
    return Declaration(cited.key, value, cited.source, cited.ops, dtypes, cited.sizes)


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


def cited_declarations(device: Device, stack: str, versions: Mapping[str, str]) -> list[Declaration]:
    cited = (each for profile in profiles_for(device, stack) for each in profile.says.declaration)
    return [_as_declaration(each) for each in cited if each.applies(device, stack, versions)]


def arithmetic_variables() -> dict[str, str]:
    """Those that are set, of every profile's: a stack file may call any library."""
    patterns = [pattern for profile in shipped_profiles().values() for pattern in profile.says.environment]
    return {
        name: value
        for name, value in sorted(os.environ.items())
        if any(fnmatchcase(name, p) for p in patterns)
    }
