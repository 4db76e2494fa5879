"""nvdisasm as the judge of an edit that moves instructions: it names every offset in a cubin by a label."""

import random
import re
import struct
import subprocess
import tempfile
from pathlib import Path

from basalt_cert.sass.assembler.image import Image
from basalt_cert.sass.cubin import read_cubin
from basalt_cert.sass.nvdisasm import executable

FILLER = "LOP3.LUT RZ, RZ, 0x7777, RZ, 0x3c, !PT"
# Debugging tables are not updated, and jump tables are listed as bare bytes.
_LEFT_OUT = re.compile(r"\.(rela?\.)?(debug_|nv_debug|nv\.merc|nv\.capmerc|nv\.constant2)")


def with_fillers(text: str, rng: random.Random, share: float = 0.2) -> str:
    """With an idle instruction after some others, in each kernel that allows it."""
    rows, is_fixed = [], False
    for row in text.split("\n"):
        is_fixed = row.startswith(".fixed") or (is_fixed and not row.startswith(".kernel"))
        rows.append(row)
        is_running = re.search(r"stall=[1-9]", row) and not re.search(
            r"\b(CALL|RET|BRA|BRXU?|EXIT)\b|reuse", row
        )
        if is_running and not is_fixed and rng.random() < share:
            rows.append(f"    {FILLER} ; stall=2")
    return "\n".join(rows)


def symbolic_listing(cubin: bytes) -> list[str]:
    """nvdisasm's listing of code and tables, less the fillers, the padding, and whatever shows an address."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "moved.cubin").write_bytes(cubin)
        run = subprocess.run(
            [executable(), Path(folder, "moved.cubin")], capture_output=True, text=True, check=True
        )
    rows = []
    for section in re.split(r"^//-+ ", run.stdout, flags=re.MULTILINE):
        if not _LEFT_OUT.match(section):
            rows += _kernel_rows(section) if section.startswith(".text.") else _rows(section)
    # Each jump table must still repeat the targets that nvdisasm has listed for its branch.
    # Other kernels may have the same table by chance, so only this one's sections count.
    image = Image(memoryview(cubin))
    for kernel in read_cubin(memoryview(cubin)).kernels:
        own = b"".join(image.content(at) for name, at in image.index_of.items() if name.endswith(kernel.name))
        tables = (struct.pack(f"<{len(targets)}I", *targets) for targets in kernel.branch_targets.values())
        rows += [f"a jump table occurs {own.count(table)} times" for table in tables]
    return rows


def _rows(section: str) -> list[str]:
    return [" ".join(re.sub(r"/\*[0-9a-f]+\*/", "", row).split()) for row in section.splitlines()]


def _kernel_rows(section: str) -> list[str]:
    """nvdisasm prints two offsets as numbers: a return address, and the base of an indirect branch."""
    lines = [(int(at, 16), text) for at, text in re.findall(r"/\*([0-9a-f]+)\*/\s+(.*?)\s*;", section)]
    returns = [at + 16 for at, text in lines if "CALL.REL" in text]
    rows = []
    for row in section.splitlines():
        if line := re.search(r"/\*([0-9a-f]+)\*/.*?(?:MOV R\d+,|BRXU? U?R\d+) (-?0x[0-9a-f]+)", row):
            at, value = int(line[1], 16), int(line[2], 16)
            if "BRX" in row:
                row = row.replace(f" {line[2]}", f" start{at + 16 + value:+}")
            elif value == next((place for place in returns if place > at), None):
                row = row.replace(f" {line[2]}", " the next return")
        rows += [] if FILLER in row or re.search(r"\bNOP\s*;", row) else _rows(row)
    return rows
