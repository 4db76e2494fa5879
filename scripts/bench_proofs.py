"""Times `kcert prove` from start to exit, compilation included. Linux and macOS.

Run from the repository's root: python -m scripts.bench_proofs
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.proofs.cases import attention, layernorm, matmul, reduction, softmax

CASES = {
    "tree reduction of 1,024": reduction(1024, 1024),
    "tiled matmul, 64x64x64": matmul(64, 16),
    "tiled matmul, 96x96x96": matmul(96, 16),
    "tiled matmul, 128x128x128": matmul(128, 16),
    "the same, ragged at 120": matmul(120, 16),
    "online softmax, 4x64": softmax(4, 64, 64),
    "flash attention, 2x32x4": attention(2, 32),
    "one-pass layernorm, 2x768": layernorm(2, 768),
}


def main() -> None:
    print(f"{'':28}{'verdict':>8}{'wall s':>8}{'CPU s':>8}{'MiB':>6}")
    for name, pair in CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, "-m", "basalt_cert", "prove", str(pair.write(Path(folder)))]
            started = time.monotonic()
            with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
                verdict = process.stdout.read().split()[0]
                usage = os.wait4(process.pid, 0)[2]  # It counts the prover's process too.
            wall, cpu = time.monotonic() - started, usage.ru_utime + usage.ru_stime
        peak = usage.ru_maxrss >> (20 if sys.platform == "darwin" else 10)
        print(f"{name:28}{verdict:>8}{wall:8.1f}{cpu:8.1f}{peak:6}", flush=True)


if __name__ == "__main__":
    main()
