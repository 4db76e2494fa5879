"""Verdicts on the imitations of public bug reports in tests/reported/, and on their honest twins.

Run: python scripts/campaigns/reported_rates.py [NAME...]

A fault is caught when it fails a check that its twin does not. Exits 1 unless all are, and all twins pass.
"""

import json
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
FOLDER = ROOT / "tests" / "reported"
SECONDS = {"standard": 300, "thorough": 1800}


def judge(name, fault):
    """kcert's exit status, its failed checks by contract, op and dtype, and why it reached no verdict."""
    source = (FOLDER / f"{name}.py").read_text()
    level = "thorough" if 'LEVEL = "thorough"' in source else "standard"
    reference = FOLDER / "references" / f"{name}.py"
    with tempfile.TemporaryDirectory() as scratch:
        stack = Path(scratch, f"{name}.py")
        stack.write_text(source.replace("\nFAULT = True\n", f"\nFAULT = {fault}\n"))
        shutil.copy(FOLDER / "honest.py", scratch)
        command = [sys.executable, "-m", "basalt_cert", "run", "--device", "cpu", "--stack", stack]
        command += ["--no-audit", "--seed", "1", "--jobs", "1", "--level", level, "--out", scratch, "--json"]
        command += ["--ops", reference] if reference.exists() else []
        try:
            done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=SECONDS[level])
        except subprocess.TimeoutExpired:
            return 3, {}, f"no verdict within {SECONDS[level]} s"
    if '"statement"' not in done.stdout:  # Python's own exit status on a crash is that of a failed check.
        return 3, {}, done.stderr.strip()[-400:]
    runs = json.loads(done.stdout)["statement"]["predicate"]["runs"]
    failed = {
        f"{contract['id']} {check['op']} {check['dtype']}": check
        for run in runs
        for contract in run["contracts"]
        for check in contract["checks"]
        if check["verdict"] in ("fail", "error")
    }
    return done.returncode, failed, done.stderr.strip()[-400:] if done.returncode > 1 else ""


def describe(role, failed, problem):
    for key, check in failed.items():
        witness = check.get("witness") or {}
        print(f"  {role}, {key}: [{check.get('cause') or 'no cause'}] {check.get('diagnosis', '')}")
        print("     ", *(witness.get(field, "") for field in ("case", "detail", "boundary")))
    if problem:
        print(f"  {role}: {problem}")


def main(names):
    known = sorted(
        {path.stem for path in FOLDER.glob("[a-z]*.py")} - {"honest", "test_caught", "test_imitations"}
    )
    if unknown := sorted(set(names) - set(known)):
        print(f"No such imitation: {', '.join(unknown)}", file=sys.stderr)
        return 2
    counts = Counter()
    for name in names or known:
        started = time.monotonic()
        status, failed, problem = judge(name, True)
        twin_status, accused, twin_problem = judge(name, False)
        found = {key: check for key, check in failed.items() if key not in accused}
        caught = status == 1 and bool(found)
        twin = {0: "passes", 1: "ACCUSED"}.get(twin_status, "NOT JUDGED")
        counts.update(["tried", twin, "caught" if caught else "missed"])
        report = re.search(r"\S+#\d+", (FOLDER / f"{name}.py").read_text())[0]
        seconds = time.monotonic() - started
        print(f"{name} ({report}): {'caught' if caught else 'MISSED'}, twin {twin}, {seconds:.0f} s")
        describe("fault", found, problem)
        describe("twin", accused, twin_problem)
        sys.stdout.flush()
    print(
        f"Caught {counts['caught']} of {counts['tried']}. "
        f"Twins accused: {counts['ACCUSED']}; not judged: {counts['NOT JUDGED']}."
    )
    return 0 if counts["caught"] == counts["passes"] == counts["tried"] else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
