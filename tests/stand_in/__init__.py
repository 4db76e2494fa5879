"""Real CuPy and NVRTC over a CUDA driver that launches nothing, for x86-64 Linux with gcc.

Every result is wrong, so this says nothing of values. It shows what raises, what does not compile, and which
dtypes come back. To run any command over it: python -m tests.stand_in kcert run --device 0 --level quick
"""

import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
# CuPy stays out of the environment proper, where every other run would import it only to find no driver.
PACKAGES = Path(sys.prefix, "stand-in")
REQUIREMENTS = ("cupy-cuda13x==14.2.*", "cuda-pathfinder")
HEADERS = ("nvidia-cuda-runtime==13.*", "nvidia-cuda-crt==13.*", "nvidia-cuda-cccl==13.*")
CAN_RUN = platform.system() == "Linux" and platform.machine() == "x86_64" and bool(shutil.which("gcc"))


def install():
    if not (PACKAGES / "complete").exists():
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--upgrade"]
        subprocess.run([*pip, "--target", PACKAGES, *REQUIREMENTS, *HEADERS], check=True)
        (PACKAGES / "complete").touch()


def _shared_library(source, path, *options):
    command = ["gcc", "-shared", "-fPIC", "-w", source, f"-Wl,-soname={path.name}", *options, "-o", path]
    subprocess.run(command, check=True)


def _blas(folder):
    """Each cuBLAS function that CuPy calls does nothing, and succeeds."""
    bindings = PACKAGES.glob("cupy_backends/cuda/libs/cublas.cp*.so")
    wanted = subprocess.check_output(["nm", "--dynamic", "--undefined-only", *bindings], text=True)
    bodies = dict.fromkeys(re.findall(r"\bcublas\w+", wanted), "(void) { return 0; }")
    bodies["cublasCreate_v2"] = "(void **handle) { *handle = handle; return 0; }"
    bodies["cublasGetProperty"] = "(int which, int *value) { *value = which ? 0 : 13; return 0; }"
    (folder / "blas.c").write_text("".join(f"int {name}{body}\n" for name, body in bodies.items()))
    (folder / "versions").write_text("libcublas.so.13 { global: *; };")
    _shared_library(folder / "blas.c", folder / "libcublas.so.13", f"-Wl,--version-script={folder}/versions")
    _shared_library(folder / "blas.c", folder / "libcublasLt.so.13")


def build(folder):
    """Returns the environment variables under which Python uses it."""
    install()
    toolkit = PACKAGES / "nvidia/cu13"
    _shared_library(HERE / "driver.c", folder / "libcuda.so.1", f"-I{toolkit}/include")
    _blas(folder)
    shutil.copy(HERE / "sitecustomize.py", folder)
    return {
        "CUDA_STAND_IN": str(folder),
        "CUDA_PATH": str(toolkit),
        "CUPY_ACCELERATORS": "",  # CUB is linked into CuPy, and would call the real driver.
        "PYTHONPATH": os.pathsep.join([str(folder), str(PACKAGES)]),
    }
