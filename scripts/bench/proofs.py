"""Times `kcert prove` from start to exit, compilation included. Linux only.

Run from the repository's root: python -m scripts.bench.proofs
"""

import sys
import tempfile
from pathlib import Path

from scripts.bench.timing import timed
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
            cost = timed(command)
        verdict, (wall, cpu, peak) = cost.output.split()[0], cost.figures
        print(f"{name:28}{verdict:>8}{wall:8.1f}{cpu:8.1f}{peak:6}", flush=True)


if __name__ == "__main__":
    main()
