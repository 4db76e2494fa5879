"""The package works outside the checkout. Its dependencies are borrowed from this environment."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT


def wheel(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, ROOT], check=True
    )
    return next(tmp_path.glob("*.whl"))


def git_url(tmp_path):
    if not (shutil.which("git") and (ROOT / ".git").exists()):
        pytest.skip("needs git and a clone")
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_an_installed_copy_certifies(tmp_path, source):
    site = tmp_path / "site"
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site, source(tmp_path)],
        check=True,
    )

    def run(*command):
        return subprocess.run(
            command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)}, capture_output=True, text=True
        )

    where = run(
        sys.executable, "-c", "from basalt_cert.home import shipped_dir; print(shipped_dir('contracts'))"
    )
    assert where.stdout.startswith(str(site))
    result = run(
        site / "bin/kcert",
        "run",
        "--device=opencl:0",
        "--stack=opencl",
        "--contract=C-PRC-04",
        "--level=quick",
        "--no-audit",
    )
    assert result.returncode == 0, result.stderr
    assert len(list(tmp_path.glob("reports/*"))) == 2
