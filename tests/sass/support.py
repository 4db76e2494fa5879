"""Cubins, fatbins and libraries made for the tests. Nothing here is NVIDIA's binary."""

import hashlib
import random
import struct
from functools import cache
from pathlib import Path

import lz4.block
import pytest
import zstandard

from basalt_cert.devices.nvrtc import compile_cuda
from basalt_cert.errors import DeviceError
from basalt_cert.sass import encoding
from basalt_cert.sass.assembler.assemble import assemble
from basalt_cert.sass.assembler.disassemble import disassemble
from basalt_cert.sass.assembler.source import parse_source
from basalt_cert.sass.cubin import Kernel, read_cubin
from basalt_cert.sass.forms import Decoder
from tests.sass.listing import Listing, listings

# One of each family gets all the kernels. The others differ from these by a few numbers.
FAMILIES = ["sm_75", "sm_89", "sm_90a", "sm_100", "sm_120"]
SOURCE = Path(__file__).with_name("kernels.cu").read_text()
SMALL_SOURCE = SOURCE[: SOURCE.index("KERNEL doubles")]  # The kernels `chain` and `floats`.


@cache
def compiled(arch: str, level: int = 3, source: str = SOURCE, *options: str) -> bytes:
    try:
        return compile_cuda(source, arch, [f"--ptxas-options=-O{level}", *options]).binary
    except DeviceError as error:
        if "was not found" in str(error):
            pytest.skip("needs NVRTC")
        raise


def small(arch: str = "sm_90") -> bytes:
    return compiled(arch, 3, SMALL_SOURCE)


@cache
def listed(cubin: bytes) -> dict[str, Listing]:
    return listings(cubin)


def kernel_named(cubin: bytes, name: str) -> Kernel:
    return next(kernel for kernel in read_cubin(memoryview(cubin)).kernels if kernel.name == name)


def with_code(cubin: bytes, kernel: Kernel, code: bytes) -> bytes:
    return cubin[: kernel.file_offset] + code + cubin[kernel.file_offset + len(code) :]


@cache
def text_of(cubin: bytes) -> str:
    return disassemble(memoryview(cubin), read_cubin(memoryview(cubin)))


def assembled(text: str, decoder: Decoder) -> bytes:
    source = parse_source(text, "edited.sass")
    return assemble(source, read_cubin(source.shell), decoder).data


def mangled(text: str, rng: random.Random) -> str:
    """With a few characters dropped, doubled or replaced, as by a slip of the hand."""
    for _ in range(rng.choice([1, 1, 2, 5])):
        at = rng.randrange(len(text) + 1)
        slip = rng.choice(["", text[at : at + 3] * 2, "9" * 30, *"[]{}|,.;:+-!~@=x0RZU \t\n\0\u00e9\u0663"])
        text = text[:at] + slip + text[at + rng.randrange(2) :]
    return text


def wiped(code: bytes | memoryview) -> bytes:
    """With zeros in every control field."""
    words = encoding.as_words(code).copy()
    words[:, 1] &= (1 << encoding.STALL.shift) - 1
    return words.tobytes()


def cached_by_cupy(payload: bytes) -> bytes:
    return hashlib.sha1(payload).hexdigest().encode() + payload


def entry(cubin: bytes, arch: int = 90, packing: str = "raw", kind: int = 2, **lies: int) -> bytes:
    """A fatbin entry. `lies` replace its `size`, `packed` or `inflated` length."""
    flags, payload = {
        "raw": (0, cubin),
        "lz4": (0x2000, lz4.block.compress(cubin, store_size=False)),
        "zstd": (0x8000, zstandard.compress(cubin)),
    }[packing]
    padded = payload + bytes(-len(payload) % 8)
    told = {
        "size": len(padded),
        "packed": len(payload) * bool(flags),
        "inflated": len(cubin) * bool(flags),
    } | lies
    fields = (
        kind,
        0x101,
        64,
        told["size"],
        told["packed"],
        0,
        8,
        1,
        arch,
        0,
        0,
        0x11 | flags,
        0,
        told["inflated"],
    )
    return struct.pack("<HHIQIIHHIIIQQQ", *fields) + padded


def fatbin(*entries: bytes, size: int | None = None) -> bytes:
    body = b"".join(entries)
    return struct.pack("<IHHQ", 0xBA55ED50, 1, 16, len(body) if size is None else size) + body


def library(content: bytes, section: str = ".nv_fatbin") -> bytes:
    """An x86-64 ELF file with one section."""
    names = f"\0.shstrtab\0{section}\0".encode()
    rows = [(0, 0, 0, 0), (1, 3, 64, len(names)), (11, 1, 64 + len(names), len(content))]
    table = b"".join(
        struct.pack("<IIQQQQIIQQ", n, kind, 0, 0, at, size, 0, 0, 1, 0) for n, kind, at, size in rows
    )
    layout = 3, 62, 1, 0, 0, 64 + len(names) + len(content), 0, 64, 0, 0, 64, 3, 1
    return (
        b"\x7fELF\x02\x01\x01".ljust(16, b"\0")
        + struct.pack("<HHIQQQIHHHHHH", *layout)
        + names
        + content
        + table
    )


def archive(*members: bytes) -> bytes:
    packed = (
        f"{'kernels.o/':48}{len(data):<10}`\n".encode() + data + b"\n" * (len(data) % 2) for data in members
    )
    return b"!<arch>\n" + b"".join(packed)
