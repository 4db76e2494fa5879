"""Keeps compiled CUDA code on disk: the audit reads it, and kcert's own kernels take NVRTC many seconds."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from basalt_cert.devices import nvrtc
from basalt_cert.files import write_over
from basalt_cert.home import cache_dir


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def kept(binary: bytes, prefix: str = "") -> Path:
    path = cache_dir("cubins") / f"{prefix}{_digest(binary)}.cubin"
    write_over(path, binary)
    return path


def compiled(source: str, arch: str, options: Sequence[str], major: int) -> Path:
    """An earlier result is taken if it is intact, and nothing but these arguments can have shaped it."""
    compiler = nvrtc.nvrtc_identity(major)
    prefix = _digest(repr((source, arch, options, compiler)).encode()) + "-"
    reads_files = any("include" in text for text in (source, *options))
    for path in cache_dir("cubins").glob(f"{prefix}*.cubin") if compiler and not reads_files else ():
        with suppress(OSError):
            if path.stem == prefix + _digest(path.read_bytes()):
                return path
    return kept(nvrtc.compile_cuda(source, arch, options, major).binary, prefix)
