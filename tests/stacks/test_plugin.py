"""A stack from a package of its own, as docs/architecture.md shows it."""

import re
import subprocess
import sys

from tests.support import ROOT


def test_the_manuals_plug_in_installs_and_is_certified(kcert):
    manual = (ROOT / "docs/architecture.md").read_text()
    for name, text in re.findall(r"^```text\n# (\S+)\n(.*?)^```", manual, re.MULTILINE | re.DOTALL):
        kcert.write(f"acme/{name}", text)
    install = ["install", "--quiet", "--no-deps", "--target=site", "./acme"]
    subprocess.run([sys.executable, "-m", "pip", *install], cwd=kcert.folder, check=True)
    options = "--device=cpu", "--stack=acme", "--contract=C-EXC-01", "--level=quick", "--no-audit", "--json"
    result = kcert("run", *options, PYTHONPATH=str(kcert.folder / "site"))
    assert list(result.checks("pass")) == [("C-EXC-01", "relu", "float32")]
    assert result.predicate["vendors"][0]["code"] == ["acme 1.0, by Acme"]
