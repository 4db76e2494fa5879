"""The store of trials is only a cache."""

import itertools
import sqlite3
from contextlib import closing

import numpy as np

SOURCE = "import numpy as np\ndef exp(x): return np.exp(x)\ndef relu(x): return np.abs(x)"
OPTIONS = (
    "--device=cpu",
    "--stack=kernels.py",
    "--level=quick",
    "--contract=C-PRC-01",
    "--no-audit",
    "--seed=1",
    "--json",
)


def test_two_runs_at_once_and_any_damage_change_no_verdict(kcert, tmp_path):
    kcert.write("kernels.py", SOURCE)
    home = {"KCERT_HOME": str(tmp_path / "home")}
    kcert("keys", "show", **home)
    first, second = map(kcert.result_of, [kcert.start("run", *OPTIONS, **home) for _ in range(2)])
    assert first.checks() == second.checks()
    assert {op for _, op, _ in first.checks("fail")} == {"relu"}

    [path] = (tmp_path / "home/cache/trials").glob("*.sqlite")
    with closing(sqlite3.connect(path)) as database, database:
        rows = database.execute("SELECT key, checksum, trial FROM trials").fetchall()
        swapped = [(key, *other[1:]) for (key, *_), other in itertools.pairwise(rows)]
        database.executemany("REPLACE INTO trials VALUES (?, ?, ?)", swapped)
    assert len(rows) > 20
    assert kcert("run", *OPTIONS, **home).checks() == first.checks()

    for each in path.parent.iterdir():
        each.write_bytes(np.random.default_rng(0).bytes(100_000))
    assert kcert("run", *OPTIONS, **home).checks() == first.checks()
