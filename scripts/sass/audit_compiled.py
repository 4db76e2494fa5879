"""Audit the test kernels as ptxas compiles them at -O0 to -O3, and for debugging, on every architecture.

Run from the repository's root: python -m scripts.sass.audit_compiled FOLDER [--major 12]
The cubins stay in FOLDER, and are not compiled again. `--major` picks another NVRTC that is on the path.
"""

import argparse
import sys
from pathlib import Path

from basalt_cert.devices.nvrtc import compile_cuda
from basalt_cert.errors import DeviceError
from basalt_cert.render.audit import print_audits
from basalt_cert.sass.architectures import known_architectures
from basalt_cert.sass.audit import audit_paths
from tests.sass.products import products_source
from tests.sass.support import SOURCE

LEVELS = {**{f"O{level}": f"--ptxas-options=-O{level}" for level in range(4)}, "debug": "--device-debug"}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--major", type=int)
    parser.add_argument("--arch", action="append", type=int)
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    for arch in options.arch or known_architectures():
        target = f"sm_{arch}{'a' * (arch >= 90)}"
        for name, source in (("kernels", SOURCE), ("products", products_source(arch))):
            for level, flag in LEVELS.items():
                if not (path := options.folder / f"{name}-{target}-{level}.cubin").exists():
                    try:
                        path.write_bytes(compile_cuda(source, target, [flag], options.major).binary)
                    except DeviceError as error:
                        print(f"{path.name}: {error}"[:160])
    audits = audit_paths([options.folder])
    print_audits([audit for audit in audits if audit.verdict != "clean" or audit.warnings] or audits)
    clean = [audit for audit in audits if audit.verdict == "clean"]
    print(f"{len(clean)} of {len(audits)} cubins clean, {sum(a.instructions for a in audits):,} instructions")
    return not audits or len(clean) < len(audits)


if __name__ == "__main__":
    sys.exit(main())
