"""Every way of packing a cubin, and every way for the packing to be wrong."""

import hashlib
import io
import random
import struct
import subprocess
import sys
import zipfile

import pytest
import zstandard

from basalt_cert.sass.audit import audit_paths
from tests.sass.support import archive, cached_by_cupy, entry, fatbin, kernel_named, library, small


def wheel(**members: bytes) -> bytes:
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as packed:
        for name, data in members.items():
            packed.writestr(name, data)
    return buffer.getvalue()


def for_arch(cubin: bytes, arch: int) -> bytes:
    return cubin[:49] + bytes([arch]) + cubin[50:]


PACKINGS = {
    "cubin": lambda cubin: cubin,
    "raw": lambda cubin: fatbin(entry(b".version 8", kind=1), entry(cubin)),
    "lz4": lambda cubin: fatbin(entry(cubin, packing="lz4")),
    "zstd": lambda cubin: fatbin(entry(cubin, packing="zstd")),
    "library": lambda cubin: library(fatbin() + bytes(8) + fatbin(entry(cubin, packing="zstd"))),
    "data": lambda cubin: library(fatbin(size=99) + b"plain" * 30 + fatbin(entry(cubin)), ".data"),
    "archive": lambda cubin: archive(b"odd", library(fatbin(entry(cubin)), "__nv_relfatbin")),
    "wheel": lambda cubin: wheel(readme=b"text", lib=library(fatbin(entry(cubin, packing="lz4")))),
}


@pytest.mark.parametrize("packing", PACKINGS)
def test_code_is_found(packing, audit):
    data = PACKINGS[packing](small())
    result = audit(data)
    assert (result.verdict, result.kernels, result.sha256) == ("clean", 2, hashlib.sha256(data).hexdigest())


CUPY_NAMES = b"\x93CUPYNE\0" + struct.pack("<II5sI1s", 2, 5, b"chain", 1, b"f")


@pytest.mark.parametrize("names", [b"", CUPY_NAMES])
@pytest.mark.parametrize(("dropped", "verdict"), [(0, "clean"), (1, "clean"), (2, "corrupt")])
def test_cupy_caches_cubins_without_their_last_byte(names, dropped, verdict, audit):
    assert audit(cached_by_cupy(names + small()[: len(small()) - dropped]), "cached.cubin").verdict == verdict


def test_cupy_caches_ptx_under_the_same_suffix_and_its_digest_shows_damage(audit):
    assert audit(cached_by_cupy(b".version 8.0"), "cached.cubin").verdict == "no_code"
    assert audit(cached_by_cupy(small())[:-1], "cached.cubin").verdict == "corrupt"
    assert audit(cached_by_cupy(CUPY_NAMES[:14]), "cached.cubin").verdict == "corrupt"


def test_copies_of_code_share_a_digest_however_they_are_packed(audit):
    copies = [pack(small()) for pack in PACKINGS.values()]
    copies += (
        small() + b"padding",
        small().replace(b"chain", b"chair"),
        fatbin(entry(small()), entry(small())),
    )
    [digest] = {audit(data).code_sha256 for data in copies}
    assert digest not in (None, audit(small("sm_80")).code_sha256)
    assert audit(b"plain text").code_sha256 is None


@pytest.mark.parametrize("data", [b"plain text", library(b"", ".text"), fatbin(entry(b".version 8", kind=1))])
def test_files_without_machine_code(data, audit):
    assert audit(data).verdict == "no_code"


def test_an_unknown_architecture_is_named_and_never_judged(audit):
    future = for_arch(small(), 130)
    alone, beside = audit(future), audit(fatbin(entry(future, 130), entry(small())))
    assert (alone.verdict, alone.unchecked_names) == ("unsupported", {"sm_130": alone.instructions})
    assert (beside.verdict, beside.unchecked, beside.architectures) == (
        "partial",
        alone.instructions,
        ("sm_90",),
    )


def test_arch_selects(audit):
    data = fatbin(entry(small("sm_80"), 80), entry(small()))
    assert audit(data).architectures == ("sm_80", "sm_90")
    assert audit(data, arch="sm_90a").architectures == ("sm_90",)
    assert audit(data, arch="sm_75").verdict == "no_code"


@pytest.mark.parametrize("packing", PACKINGS)
def test_truncated_files_are_corrupt(packing, audit):
    data = PACKINGS[packing](small())
    for length in (0, 2, 10, 40, 100, len(data) // 2, len(data) - 9):
        result = audit(data[:length])
        assert (length, result.verdict, bool(result.problems)) == (length, "corrupt", True)


@pytest.mark.parametrize("packing", ["lz4", "zstd"])
@pytest.mark.parametrize("field", ["size", "packed", "inflated"])
@pytest.mark.parametrize("value", [0, 24, 1 << 14, (1 << 32) - 8])
def test_an_entry_that_lies_is_corrupt_and_hides_no_other(packing, field, value, audit):
    good = entry(small(), packing=packing)
    result = audit(fatbin(good, entry(small(), packing=packing, **{field: value}), good, good))
    assert (result.verdict, result.kernels) == ("corrupt", 6)


@pytest.mark.parametrize("size", [0, 1 << 60])
def test_a_container_that_lies_hides_nothing(size, audit):
    result = audit(fatbin(entry(small()), size=size) + fatbin(entry(small())))
    assert (result.verdict, result.kernels) == ("corrupt", 4)


def test_a_bomb_is_corrupt_under_a_memory_cap(tmp_path):
    resource = pytest.importorskip("resource")
    packer = zstandard.ZstdCompressor(1).compressobj()
    zeros = b"".join(packer.compress(bytes(1 << 20)) for _ in range(900)) + packer.flush()
    for name, claim in (("modest", 4096), ("honest", 900 << 20)):
        header = bytearray(entry(zeros, packed=len(zeros), inflated=claim))
        header[41] |= 0x80
        (tmp_path / f"{name}.fatbin").write_bytes(fatbin(header))
    run = subprocess.run(
        [sys.executable, "-m", "basalt_cert", "audit", tmp_path],
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (600 << 20, 600 << 20)),
    )
    assert (run.returncode, run.stdout.count("corrupt"), "Traceback" in run.stderr) == (2, 2, False)


def test_fuzzed_files_get_a_verdict_and_spoil_no_other(tmp_path):
    rng = random.Random(0)
    for number in range(400):
        data = bytearray(rng.choice(list(PACKINGS.values()))(small()))
        for _ in range(rng.choice([1, 4, 32])):
            at = rng.choice([rng.randrange(128), rng.randrange(len(data)), -1 - rng.randrange(1500)])
            data[at % len(data)] = rng.choice([0, 255, rng.randrange(256)])
        (tmp_path / f"{number}.cubin").write_bytes(data)
    kernel = kernel_named(small(), "floats")
    noise = bytearray(small())
    noise[kernel.file_offset : kernel.file_offset + len(kernel.code)] = rng.randbytes(len(kernel.code))
    (tmp_path / "noise.cubin").write_bytes(noise)
    (tmp_path / "whole.cubin").write_bytes(small() + b"\0")
    verdicts = {result.path: result.verdict for result in audit_paths(sorted(tmp_path.iterdir()))}
    assert len(verdicts) == 402 and {"corrupt", "partial", "hazards"} <= set(verdicts.values())
    assert verdicts[str(tmp_path / "whole.cubin")] == "clean" != verdicts[str(tmp_path / "noise.cubin")]
