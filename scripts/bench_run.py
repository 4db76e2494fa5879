"""Times `kcert run`: the main job, a stack file, and each framework that is named.

Run from the repository's root: python -m scripts.bench_run [torch] [jax]
"""

import sys
import tempfile
from pathlib import Path

from scripts.timing import kcert, show

with tempfile.TemporaryDirectory() as name:
    home = Path(name)
    run = ["run", "--no-audit", f"--out={home}"]
    main_job = [*run, "--device=opencl:0", "--stack=opencl"]
    one_op = [*run, "--device=cpu", f"--stack={Path(__file__).parents[1]}/examples/stacks/softmax_numpy.py"]
    jobs = {
        "main job, cold caches": main_job,
        "main job, warm": main_job,
        "main job, warm, quick": [*main_job, "--level=quick"],
        "--help": ["--help"],
        "a stack file with one op": one_op,
    }
    for stack in sys.argv[1:]:
        jobs |= {
            f"{stack}, {state}": [*run, "--device=cpu", f"--stack={stack}"]
            for state in ("cold caches", "warm")
        }
    for title, args in jobs.items():
        show(title, kcert(*args, home=home))
