"""Judges KernelBench's problems, with sizes shrunk, against an honest solution and planted faults.

Each solution is the problem's own `Model` as `ModelNew`. Beside kcert stands KernelBench's own test:
`allclose` on five draws of the problem's inputs, at its float32 tolerance.
Run from the repository's root: python -m scripts.campaigns.kernelbench FOLDER [--every N] [--only PATTERN]
"""

import argparse
import ast
import math
import statistics
import tempfile
import time
import warnings
from collections import Counter
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch
from threadpoolctl import threadpool_limits

from basalt_cert.contract.loader import select, shipped_contracts
from basalt_cert.contract.plan import Choices, cases_of, checks_of
from basalt_cert.devices.host import host_device
from basalt_cert.diagnose.explain import detail
from basalt_cert.errors import InputError
from basalt_cert.judge.calibration import Calibrator
from basalt_cert.judge.cases import CaseRunner
from basalt_cert.judge.tally import tally_cases
from basalt_cert.ops.catalogue import load_catalogue
from basalt_cert.ops.model_files import built, has_dropout, inputs_of
from basalt_cert.runs.subjects import Subject, open_stack
from basalt_cert.stacks.model import FILE, StackSpec
from basalt_cert.user_files import run_file
from basalt_cert.worker.process import InProcess
from basalt_cert.worker.serve import Kernels

TOLERANCE, TRIALS = 1e-4, 5
MOST_ELEMENTS = 1 << 13  # of an input
SOLUTION = """
class ModelNew(Model):
    def forward(self, *args):
        x, run = args[0], super().forward
        return {}
"""
HONEST = "run(*args)"
FAULTS = {
    "input through float16": "run(torch.where(x.abs() < 6e4, x.half().float(), x), *args[1:])",
    "result 0.005% too large": "run(*args) * 1.00005",
    "result 0.1% too large": "run(*args) * 1.001",
    "right only where the input is not negative": "run(x.abs(), *args[1:])",
    "last input dropped": "run(torch.cat([x.flatten()[:-1], x.new_zeros(1)]).view_as(x), *args[1:])",
    "remembers its first result": "self.__dict__.setdefault(str(x.shape), run(*args)).clone()",
}


def chosen(options: argparse.Namespace) -> dict[str, str]:
    return {name: body for name, body in FAULTS.items() if options.fault in name}


def shrunk_to(source: str, cap: int, halvings: int) -> str:
    """Halves the whole numbers outside the class down to `cap`, so that most still divide what they did."""
    tree = ast.parse(source)
    for statement in (each for each in tree.body if not isinstance(each, ast.ClassDef)):
        for node in ast.walk(statement):
            for _ in range(halvings):
                if isinstance(node, ast.Constant) and type(node.value) is int and node.value > cap:
                    node.value //= 2
    return ast.unparse(tree)


def shrunk(source: str, path: Path) -> None:
    """Writes the first version that is small enough and runs, or else the smallest that runs."""
    running = {shrunk_to(source, 64, 40): math.inf}
    # Halving all numbers alike keeps their ratios, on which some problems depend.
    for cap, halvings in [*((cap, 40) for cap in (256, 128, 64, 32, 16, 8)), (4, 1), (4, 2), (4, 3)]:
        path.write_text(text := shrunk_to(source, cap, halvings))
        with suppress(Exception), torch.device("meta"):
            problem = run_file(path)
            given = inputs_of(problem)
            tensors = filter(torch.is_tensor, (*given, built(problem)(*given)))
            running[text] = max(each.numel() for each in tensors)
            if running[text] <= MOST_ELEMENTS:
                break
    path.write_text(min(running, key=running.get))


def kcert_says(problem: Path, solution: Path, pattern: str) -> tuple[str, str]:
    catalogue = {name: op for name, op in load_catalogue([problem]).items() if op.is_users}
    subject = Subject(StackSpec(FILE, path=str(solution)), host_device())
    worker, choices, passed = InProcess(Kernels().answer), Choices("standard", 1), False
    stack, calibrator = open_stack(worker, subject, catalogue, 30), Calibrator(worker, catalogue, choices)
    for contract in select(shipped_contracts(), (pattern,)):
        for op, dtype in checks_of(contract, catalogue):
            tally = tally_cases(
                CaseRunner(contract, stack),
                cases_of(contract, op, dtype, choices),
                True,
                is_fair=partial(calibrator.is_fair, contract),
            )
            if found := tally.failure or tally.error:
                return "fail", f"{found.case.id}: {found.error or detail(found)}"
            passed |= tally.verdict == "pass"
    return ("pass", "") if passed else ("none", "no case is sharp")


@torch.no_grad()
def allclose_rejects(problem: Path, solution: Path) -> bool:
    file = run_file(problem)
    models = built(file), built(file, run_file(solution))
    for trial in range(TRIALS):
        torch.manual_seed(trial)
        given = file.names["get_inputs"]()
        right, new = (model.train(not has_dropout(model))(*given) for model in models)
        if not torch.allclose(right.double(), new.double(), TOLERANCE, TOLERANCE):
            return True
    return False


def judge(
    original: Path, folder: Path, counts: Counter[str], seconds: list[float], options: argparse.Namespace
) -> str:
    problem = folder / original.name
    shrunk(original.read_text(), problem)

    def solution(name: str, body: str) -> Path:
        path = folder / f"{original.stem}-{name}.py"
        path.write_text(problem.read_text() + SOLUTION.format(body))
        return path

    started = time.process_time()
    try:
        verdict, why = kcert_says(problem, solution("honest", HONEST), options.contract)
    except InputError as error:
        verdict, why = "none", str(error).removeprefix(str(problem))
    seconds.append(time.process_time() - started)
    counts.update(["problems", verdict])
    missed = []
    for fault, body in chosen(options).items() if verdict == "pass" else ():
        path = solution(fault, body)
        caught = kcert_says(problem, path, options.contract)[0] == "fail"
        counts.update({"planted": 1, fault: caught, f"allclose {fault}": allclose_rejects(problem, path)})
        missed += [fault] * (not caught)
    return f"{verdict} in {seconds[-1]:.1f} s {why}{' missed: ' * bool(missed)}{'; '.join(missed)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="that holds level1, level2 and level3")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="take one problem in N")
    parser.add_argument("--only", default="*", metavar="PATTERN")
    parser.add_argument("--levels", default="[12]", metavar="PATTERN")
    parser.add_argument("--contract", default="*", metavar="PATTERN")
    parser.add_argument("--fault", default="", metavar="TEXT", help="plant only those whose names have it")
    options, counts, seconds = parser.parse_args(), Counter(), []
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder, threadpool_limits(1):
        for path in sorted(options.folder.glob(f"level{options.levels}/{options.only}.py"))[:: options.every]:
            print(
                f"{path.parent.name}/{path.stem}: {judge(path, Path(folder), counts, seconds, options)}",
                flush=True,
            )
    problems, accused = counts["problems"], counts["fail"]
    judged = problems - counts["none"]
    print(f"{judged} of {problems} problems get a verdict; {accused} honest solutions accused")
    print(
        f"Median time to judge an honest solution: {statistics.median(seconds):.1f} s of CPU, less start-up"
    )
    print(f"{'caught, of ' + str(counts['planted'] // len(chosen(options))):46}{'kcert':>8}{'allclose':>10}")
    for fault in chosen(options):
        print(f"{fault:46}{counts[fault]:8}{counts[f'allclose {fault}']:10}")


if __name__ == "__main__":
    main()
