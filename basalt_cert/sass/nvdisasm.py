"""NVIDIA's disassembler, asked about loose instruction words."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from basalt_cert.errors import KcertError
from basalt_cert.sass.cubin import WORD_BYTES

_LINE = re.compile(r"^[ \t]*/\*([0-9a-f]+)\*/[ \t]+([^;\n]*);", re.MULTILINE)
_REFUSED_ADDRESS = re.compile(r"at address 0x([0-9a-f]+)")
_F2FP = 0x23E
_MAX_LAUNCHES = 32
_TIMEOUT_SECONDS = 120


@cache
def executable() -> Path:
    """The wheel's copy first: it knows every architecture that has a table."""
    name = "nvdisasm.exe" if os.name == "nt" else "nvdisasm"
    found = [path for entry in sys.path if entry for path in Path(entry).glob(f"nvidia/*/bin/{name}")]
    found += [Path(root, "bin", name) for key in ("CUDA_PATH", "CUDA_HOME") if (root := os.environ.get(key))]
    found += map(Path, filter(None, [shutil.which(name)]))
    for path in found:
        if os.access(path, os.X_OK):
            return path
    raise KcertError("nvdisasm was not found; install nvidia-cuda-nvdisasm, or set CUDA_PATH")


def texts_of(words: Sequence[int], arch: int) -> dict[int, str]:
    """The text of each word. Those that nvdisasm refuses are left out."""
    return {word: text for word, (_, text) in listing(words, arch).items()}


def listing(words: Sequence[int], arch: int) -> dict[int, tuple[int, str]]:
    """As `texts_of`, and before each text the address that it was given, from which a branch counts."""
    # The `a` variant of an architecture has all the instructions of the plain one.
    lines = _disassemble(words, f"SM{arch}a" if arch >= 90 else f"SM{arch}")
    # Turing's libraries use F2FP, which nvdisasm prints only from sm_80 on.
    hidden = [word for word in words if arch == 75 and word not in lines and word & 0xFFF == _F2FP]
    return lines | _disassemble(hidden, "SM80")


def _disassemble(words: Sequence[int], target: str) -> dict[int, tuple[int, str]]:
    lines: dict[int, tuple[int, str]] = {}
    pending = [list(words)] if words else []
    for _ in range(_MAX_LAUNCHES):
        if not pending:
            break
        asked = pending.pop(0)
        run = _run(asked, target)
        # One illegal word suppresses the whole listing: drop those named, or else halve the list.
        if not run.returncode:
            found = ((int(at, 16), text.rstrip()) for at, text in _LINE.findall(run.stdout))
            lines |= {asked[line[0] // WORD_BYTES]: line for line in found}
        elif refused := {int(at, 16) // WORD_BYTES for at in _REFUSED_ADDRESS.findall(run.stderr)}:
            pending += filter(None, [[word for index, word in enumerate(asked) if index not in refused]])
        elif "binary" in run.stderr:
            raise KcertError(f"{executable()} does not know {target}; install a newer nvidia-cuda-nvdisasm")
        elif len(asked) > 1:
            pending += asked[: len(asked) // 2], asked[len(asked) // 2 :]
    return lines


def _run(words: Sequence[int], target: str) -> subprocess.CompletedProcess[str]:
    with tempfile.TemporaryDirectory(prefix="kcert-sass-") as folder:
        path = Path(folder, "words.bin")
        path.write_bytes(b"".join(word.to_bytes(WORD_BYTES, "little") for word in words))
        command = [str(executable()), "--no-dataflow", "--binary", target, str(path)]
        try:
            return subprocess.run(
                command, capture_output=True, text=True, errors="replace", timeout=_TIMEOUT_SECONDS
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise KcertError(f"{executable()} could not be run: {error}") from error
