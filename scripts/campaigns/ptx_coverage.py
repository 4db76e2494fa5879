"""What share of a library's PTX entries parse, and what share use only instructions that are modelled.

Needs NVIDIA's cuobjdump. Usage: python scripts/campaigns/ptx_coverage.py libcurand.so.10 [--cuobjdump PATH]
"""

import argparse
import re
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

from basalt_cert.errors import InputError
from basalt_cert.proofs.ptx.layout import Layout
from basalt_cert.proofs.ptx.parser import parse
from basalt_cert.proofs.ptx.program import decode
from basalt_cert.proofs.ptx.terms import workspace


def survey(path: Path, tally: Counter[str], obstacles: Counter[str]) -> None:
    text = path.read_text(errors="replace")
    # By name, since an entry may be declared before it is defined.
    tally["entries"] += len(set(re.findall(r"^[.\w \t]*\.entry\s+([\w$]+)", text, re.MULTILINE)))
    try:
        module = parse(text, path.name)
    except InputError as error:
        print(error)
        return
    tally["parse"] += len(module.entries)
    for entry in module.entries.values():
        with workspace():
            try:
                program = decode(module, entry, Layout("kernel"))
            except InputError as error:
                print(error)
                continue
            refused = {program.ops[at].written.opcode for at in program.refusals}
        tally["use only modelled instructions"] += not refused
        obstacles.update(refused)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", type=Path)
    parser.add_argument("--cuobjdump", default="cuobjdump")
    options = parser.parse_args()
    tally, obstacles = Counter[str](), Counter[str]()
    with tempfile.TemporaryDirectory() as folder:
        command = [options.cuobjdump, "--extract-ptx", "all", str(options.library.resolve())]
        subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
        for path in sorted(Path(folder).glob("*.ptx")):
            survey(path, tally, obstacles)
    for what, count in tally.items():
        print(f"{count:6} {count / max(tally['entries'], 1):7.1%} {what}")
    for opcode, count in obstacles.most_common(15):
        print(f"{count:6} entries have a refused {opcode}")


if __name__ == "__main__":
    main()
