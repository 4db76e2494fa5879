"""`kcert prove -- COMMAND`."""

import json
import os
import subprocess
import sys

import pytest

from tests.proofs.cases import KERNELS


def kcert(folder, *words):
    command, cache = [sys.executable, "-m", "basalt_cert", "prove", *words], {"TRITON_CACHE_DIR": str(folder)}
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | cache)


@pytest.mark.skipif(sys.platform != "linux", reason="Triton needs Linux")
def test_each_distinct_launch_is_proved_with_its_own_arguments(tmp_path):
    program = KERNELS / "launches.py"
    done = kcert(tmp_path, "--json", "--", sys.executable, program)
    *launches, last = proofs = json.loads(done.stdout)["proofs"]
    found = [
        (p["file"].partition(",")[0], p["findings"][0]["kind"] if p["findings"] else p["verdict"])
        for p in launches
    ]
    assert found == [
        ("in_place", "proved"),
        ("add_to_empty", "uninitialized_read"),
        ("add_to_empty", "proved"),
        ("overlapping_views", "proved"),
        ("overlapping_views", "race"),
        ("count_down", "proved"),
        ("look_up", "proved"),
        ("count_down", "proved"),
        ("look_up", "out_of_bounds"),
        ("through_a_table", "proved"),
        ("through_a_table", "out_of_bounds"),
        ("tuned", "proved"),
        ("tuned", "out_of_bounds"),
        ("by_descriptor", "proved"),
        ("not_interpreted", "proved"),
        ("look_up", "undecided"),
    ], (done.stderr, proofs)
    line = program.read_text().partition("# the stray load")[0].count("\n") + 1
    assert launches[8]["findings"][0]["where"] == f"launches.py:{line}"
    assert (done.returncode, last["verdict"]) == (1, "unknown")
    assert "exited with status 4" in last["summary"]
    assert list(tmp_path.rglob("tuned.ptx")) and not list(tmp_path.rglob("*.autotune.json"))


@pytest.mark.parametrize(
    ("words", "status", "said"),
    [
        (["--", sys.executable, "-c", "pass"], 3, "launched no Triton kernel"),
        ([sys.executable, os.devnull], 3, "launched no Triton kernel"),
        (["--", "./no such program"], 2, "no such program: cannot be run"),
        (["test.py"], 2, "kcert prove -- python test.py"),
        (["--arch", "gfx942", "--", "python"], 2, "sm_80 or later"),
        (["--", "gone.toml"], 2, "gone.toml: cannot be read"),
    ],
)
def test_a_command_that_proves_nothing(words, status, said, tmp_path):
    done = kcert(tmp_path, *words)
    assert done.returncode == status
    assert said in " ".join((done.stdout + done.stderr).split())
