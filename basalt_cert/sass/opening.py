"""Opens the one cubin that a command is to change."""

from pathlib import Path

from basalt_cert.errors import InputError, KcertError
from basalt_cert.sass import containers
from basalt_cert.sass.architectures import known_architectures
from basalt_cert.sass.cubin import Cubin, arch_name, read_cubin
from basalt_cert.sass.elf import CorruptError


def open_cubin(path: Path) -> tuple[memoryview, Cubin]:
    data = containers.mapped(path)
    return data, checked_cubin(data, str(path), "; this takes one cubin, as `cuobjdump -xelf` gives")


def checked_cubin(data: memoryview, name: str, advice: str = "") -> Cubin:
    if len(data) > containers.MAX_CUBIN_BYTES:
        raise InputError(f"{name}: larger than the limit of {containers.MAX_CUBIN_BYTES >> 20} MiB")
    try:
        cubin = read_cubin(data)
    except CorruptError as error:
        raise InputError(f"{name}: {error}{advice}") from error
    if cubin.arch not in known_architectures():
        raise KcertError(f"{name}: there is no table for {arch_name(cubin.arch)}")
    return cubin


def require_other_file(source: Path, target: Path) -> None:
    if target.exists() and source.exists() and target.samefile(source):
        raise InputError(f"{target}: this would overwrite the input; give the output another name")
