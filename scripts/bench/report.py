"""Times `kcert report` on copies of a certificate, each signed as from a node of its own.

Run from the repository's root: python -m scripts.bench.report CERT [COUNT...]
"""

import os
import sys
import tempfile
from pathlib import Path

from basalt_cert.certificate.store import read_certificate
from scripts.bench.timing import kcert, show
from tests.support import on_node, save


def main():
    predicate = read_certificate(Path(sys.argv[1])).predicate
    for count in map(int, sys.argv[2:] or (100, 1000)):
        with tempfile.TemporaryDirectory() as name:
            home = Path(name)
            os.environ["KCERT_HOME"] = name
            for number in range(count):
                save(home / f"in/{number}.json", on_node(predicate, f"node{number}"))
            show(
                f"report of {count:,} certificates",
                kcert("report", home / "in", f"--out={home}/out", home=home),
            )
            [page] = home.glob("out/*.html")
            print(f"  its page: {page.stat().st_size >> 10:,} KiB")


if __name__ == "__main__":
    main()
