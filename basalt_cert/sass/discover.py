"""Where GPU code is: in a folder, or anywhere on this machine."""

import os
import re
import shutil
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from basalt_cert.errors import InputError
from basalt_cert.sass import containers

# The compilers and profilers hold no kernels that a program runs, and they are large to search.
_TOOL = re.compile(r"lib(nvrtc|nvJitLink|nvvm|nvfatbin|nvptx|cupti|nvperf|pcsampling|checkpoint)")
_TORCH_LIBRARY = re.compile(r"lib(cu|nccl|.*cuda|.*nvshmem).*")


def expand(paths: Iterable[Path | str]) -> dict[Path, bool]:
    """The files at or under `paths`, each once, and whether it was named itself."""
    found: dict[Path, tuple[Path, bool]] = {}
    for path in map(Path, paths):
        if os.path.isdir(path):  # noqa: PTH112 - Path.is_dir raises where permission is denied.
            for file in filter(_may_hold_code, _files_under(path)):
                found.setdefault(_real(file), (file, False))
        elif os.path.exists(path):  # noqa: PTH110
            found[_real(path)] = path, True
        else:
            raise InputError(f"{path}: no such file or folder")
    return dict(found.values())


def installed_libraries() -> list[Path]:
    """The files with cubins among NVIDIA's wheels, PyTorch, the toolkit, and Triton's and CuPy's caches."""
    return [*vendor_libraries(), *(path for folder in kernel_caches() for path in cubins_under(folder))]


def vendor_libraries() -> list[Path]:
    """Those with cubins in NVIDIA's wheels, PyTorch and the toolkit. cuBLAS, which runs call, is first."""
    libraries = dict.fromkeys(map(_real, [*_in_packages(), *_in_toolkits()]))
    found = [path for path in libraries if not _TOOL.match(path.name) and _holds_cubins(path)]
    return sorted(found, key=lambda path: not path.name.startswith("libcublas"))


def kernel_caches() -> list[Path]:
    """Where CuPy and Triton keep the kernels that they have compiled. The folders need not exist."""
    home = os.path.expanduser("~")  # noqa: PTH111 - Path.home raises where there is no home.
    cupy = os.environ.get("CUPY_CACHE_DIR") or Path(home, ".cupy/kernel_cache")
    triton = os.environ.get("TRITON_CACHE_DIR") or Path(os.environ.get("TRITON_HOME", home), ".triton/cache")
    return [Path(cupy), Path(triton)]


def cubins_under(folder: Path) -> list[Path]:
    return [path for path in _files_under(folder) if path.suffix == ".cubin" and os.path.isfile(path)]  # noqa: PTH113


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _files_under(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        folders.sort()
        yield from (Path(parent, name) for name in sorted(names))


def _may_hold_code(path: Path) -> bool:
    try:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            return containers.may_hold_code(path.name, file.read(8))
    except OSError:  # Pass it on if it looks like code, so that it is reported and not lost.
        return containers.may_hold_code(path.name, b"")


def _holds_cubins(path: Path) -> bool:
    try:
        return next(containers.entries(path, containers.mapped(path)), None) is not None
    except InputError:
        return False


def _libraries_in(folders: Iterable[Path]) -> Iterator[Path]:
    for folder in folders:
        yield from sorted(path for path in folder.glob("lib*.so*") if containers.is_library_name(path.name))


def _in_packages() -> Iterator[Path]:
    for site in map(Path, filter(None, sys.path)):
        yield from _libraries_in(sorted(site.glob("nvidia/*/lib")))
        yield from (
            path for path in _libraries_in([site / "torch/lib"]) if _TORCH_LIBRARY.fullmatch(path.name)
        )


def _in_toolkits() -> Iterator[Path]:
    roots = [os.environ.get("CUDA_PATH"), os.environ.get("CUDA_HOME"), "/usr/local/cuda", "/opt/cuda"]
    # Under /usr, nvcc shares its lib folder with the whole system.
    if (nvcc := shutil.which("nvcc")) and (root := _real(Path(nvcc)).parent.parent) != Path("/usr"):
        roots.append(str(root))
    yield from _libraries_in(Path(root, name) for root in roots if root for name in ("lib64", "lib"))
    yield from _libraries_in(Path(sys.prefix).glob("targets/*/lib"))  # Conda's toolkit.
