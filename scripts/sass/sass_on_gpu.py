"""Test the audit, the assembler and the scheduler on a GPU. Needs CuPy and NVRTC, and no network.

    python scripts/sass/sass_on_gpu.py OUT_DIR

It writes OUT_DIR/sass.json as it goes. The exit status is 0 if all holds, 1 for a wrong result that was not
foreseen, and 3 for no conclusion, as over a driver that launches nothing.
"""

import argparse
import hashlib
import json
import multiprocessing
import random
import re
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import numpy as np

from basalt_cert.devices.nvrtc import compile_cuda, nvrtc_version
from basalt_cert.errors import describe
from basalt_cert.files import write_over
from basalt_cert.sass import encoding
from basalt_cert.sass.cubin import Cubin, Kernel, read_cubin, with_code
from basalt_cert.sass.nvdisasm import texts_of

SOURCE = Path(__file__).with_suffix(".cu")
WORDS, BLOCKS, THREADS, DEPTH = 1 << 22, 1024, 256, 64
VICTIM_WORDS, VICTIM_RUNS = 512, 4
LAUNCH_SECONDS = 20  # The first launch also starts CUDA.
SECONDS = 75  # After so long, no further part is begun.


# These run in the worker.


def describe_device() -> dict:
    import cupy

    name = cupy.cuda.runtime.getDeviceProperties(0)["name"].decode()
    driver = cupy.cuda.runtime.driverGetVersion()
    return {"name": name, "arch": int(cupy.cuda.Device().compute_capability), "driver": driver}


@cache
def inputs() -> np.ndarray:
    return np.random.default_rng(0).uniform(0.5, 2, WORDS).astype(np.float32).view(np.uint32)


def loaded(cubin: bytes, name: str):
    import cupy

    module = cupy.cuda.function.Module()
    module.load(cubin)
    return module.get_function(name)


def run_victim(cubin: bytes, name: str) -> str:
    """One warp, so that no other fills a gap. Fresh inputs each time, or a stale register might be right."""
    import cupy

    kernel, digest = loaded(cubin, name), hashlib.sha256()
    for run in range(VICTIM_RUNS):
        y = cupy.asarray(inputs()[run * VICTIM_WORDS :][:VICTIM_WORDS])
        kernel((1,), (32,), (y, y, np.int32(0)))
        digest.update(y.get())
    return digest.hexdigest()


def run_workload(cubin: bytes, name: str, is_timed: bool) -> tuple[list[str], float | None]:
    """The digests of three runs, and the median microseconds of a launch."""
    import cupy

    kernel, x, digests, times = loaded(cubin, name), cupy.asarray(inputs()), [], []
    for _ in range(3):
        y = cupy.zeros(WORDS, np.uint32)
        kernel((BLOCKS,), (THREADS,), (y, x, np.int32(DEPTH)))
        digests.append(hashlib.sha256(y.get()).hexdigest())
    for _ in range(9 * is_timed):
        start, end = cupy.cuda.Event(), cupy.cuda.Event()
        start.record()
        for _ in range(10):
            kernel((BLOCKS,), (THREADS,), (y, x, np.int32(DEPTH)))
        end.record()
        end.synchronize()
        times.append(100 * cupy.cuda.get_elapsed_time(start, end))
    return digests, float(np.median(times)) if times else None


class Worker:
    """A fault spoils a CUDA context for good, so launches run in a process that can be replaced."""

    def __init__(self) -> None:
        self._pool = multiprocessing.get_context("spawn").Pool(1)

    def __call__(self, function, *arguments):
        try:
            return self._pool.apply_async(function, arguments).get(LAUNCH_SECONDS)
        except Exception:
            self.close()
            self.__init__()
            raise

    def close(self) -> None:
        self._pool.terminate()


def launches(worker: Worker, cubin: bytes) -> bool:
    expected = np.zeros(WORDS, np.uint32)
    expected[: BLOCKS * THREADS] = ~inputs()[: BLOCKS * THREADS]
    return set(worker(run_workload, cubin, "canary", False)[0]) == {hashlib.sha256(expected).hexdigest()}


def spoilable(texts: list[str]) -> range:
    """The instructions after the last address is ready, up to the exit. None if there is any other branch."""
    end = next(
        index for index, text in enumerate(texts) if re.search(r"\b(EXIT|BRA|CALL|BAR|WARPSYNC)\b", text)
    )
    pairs = {(file, int(n)) for text in texts for file, n in re.findall(r"\[(U?R)(\d+)", text)}
    halves = "|".join(f"{file}{n + half}" for file, n in pairs for half in (0, 1))
    first = next(index for index, text in enumerate(texts) if re.search(r"\b(LDG|STG)\b", text))
    is_touched = any(re.search(rf"(?<!\[)\b({halves})\b", text) for text in texts[first:end])
    return range(first, end) if texts[end] == "EXIT" and not is_touched else range(0)


def unsafe_edits(kernel: Kernel, texts: list[str]) -> Iterator[tuple[str, bytes]]:
    """Every stall cut by one, and cut to one, and every wait removed. The audit has no say in them."""
    shipped = encoding.as_words(kernel.code)
    for index in spoilable(texts):
        stall, waits = encoding.STALL.get(shipped, index), encoding.WAITS.get(shipped, index)
        for cut in sorted({1, stall - 1}) if stall > 1 else ():
            encoding.set_stall(words := shipped.copy(), index, cut)
            encoding.YIELD.set(words, index, cut <= encoding.LONGEST_YIELDING_STALL)
            yield f"{index * 16:#x} {texts[index]}: stall {stall} cut to {cut}", words.tobytes()
        if waits and index > spoilable(texts).start:
            encoding.WAITS.set(words := shipped.copy(), index, 0)
            yield f"{index * 16:#x} {texts[index]}: wait removed", words.tobytes()


def try_audit(worker: Worker, cubin: bytes, kernel: Kernel, texts: list[str], folder: Path) -> dict:
    from basalt_cert.sass.audit import audit_paths
    from basalt_cert.sass.repair import repair_file

    expected, counts, failures = worker(run_victim, cubin, kernel.name), Counter(), []
    if worker(run_victim, cubin, kernel.name) != expected:
        raise RuntimeError("the unedited kernel does not repeat its own result")
    edits = {}
    for number, (edit, code) in enumerate(unsafe_edits(kernel, texts)):
        edits[path := folder / f"{kernel.name}-{number}.cubin"] = edit
        path.write_bytes(with_code(cubin, [kernel], code))
    for (path, edit), audit in zip(edits.items(), audit_paths(edits), strict=True):
        is_wrong = worker(run_victim, path.read_bytes(), kernel.name) != expected
        counts[
            f"{'wrong' if is_wrong else 'right'} and {'reported' if audit.errors else 'not reported'}"
        ] += 1
        if is_wrong and not audit.errors:
            failures.append(f"not reported: {edit}")
        if audit.errors:
            repair_file(path, folder / "mended.cubin")
            is_right = worker(run_victim, (folder / "mended.cubin").read_bytes(), kernel.name) == expected
            counts["repaired and right" if is_right else "repaired and wrong"] += 1
            failures += [] if is_right else [f"wrong after repair: {edit}"]
    return {"counts": counts, "failures": failures}


def with_insertions(text: str, rng: random.Random) -> str:
    """Harmless new instructions, on a new register, and some old ones stripped of their control fields."""
    kernels = text.split("\n.kernel ")
    for number, kernel in enumerate(kernels[1:], 1):
        spare = (max(map(int, re.findall(r"\bR(\d+)\b", kernel.partition("\n.elf")[0]))) + 4) // 2 * 2
        rows = []
        for row in kernel.split("\n"):
            is_plain = re.search(r"stall=[1-9]", row) and not re.search(r"CALL|GMMA|WARPGROUP", row)
            is_stripped = is_plain and rng.random() < 0.1
            rows.append(re.sub(r" (stall=|write=|read=|wait=|yield)\S*", "", row) if is_stripped else row)
            if is_plain and "\n.fixed" not in kernel and rng.random() < 0.05:
                rows.append(f"LOP3.LUT R{spare}, R{spare}, 0x55, RZ, 0x3c, !PT ;")
        kernels[number] = "\n".join(rows)
    return "\n.kernel ".join(kernels)


def rebuilt(cubin: bytes, folder: Path) -> dict[str, bytes]:
    from basalt_cert.sass.assembler.disassemble import disassemble_file
    from basalt_cert.sass.editing import assemble_file, schedule_file

    (folder / "vendor").write_bytes(cubin)
    text = disassemble_file(folder / "vendor")
    for name, content in (("reassembled", text), ("edited", with_insertions(text, random.Random(0)))):
        (folder / "text.sass").write_text(content)
        assemble_file(folder / "text.sass", folder / name)
    schedule_file(folder / "vendor", folder / "rescheduled")
    return {name: (folder / name).read_bytes() for name in ("vendor", "reassembled", "edited", "rescheduled")}


def try_workload(worker: Worker, cubins: dict[str, bytes], name: str, is_timed: bool) -> dict:
    runs, failures = {}, []
    for version, cubin in cubins.items():
        try:
            runs[version] = worker(run_workload, cubin, name, is_timed)
        except Exception as error:
            if version == "vendor":
                raise
            failures.append(f"{version}: {describe(error)}")
    if len(set(runs["vendor"][0])) > 1:
        raise RuntimeError("the vendor's kernel does not repeat its own result")
    failures += [f"{version}: other bits" for version, run in runs.items() if run[0] != runs["vendor"][0]]
    return {"microseconds": {version: run[1] for version, run in runs.items()}, "failures": failures}


def examine(worker: Worker, report: dict, folder: Path) -> Iterator[tuple[str, str, object]]:
    """Each part as its section of the report, its name, and a function that carries it out."""
    report["device"] = worker(describe_device) | {"nvrtc": nvrtc_version()}
    arch = report["device"]["arch"]
    cubin = compile_cuda(SOURCE.read_text(), f"sm_{arch}{'a' * (arch >= 90)}").binary
    report["launches"] = launches(worker, cubin)
    parsed: Cubin = read_cubin(memoryview(cubin))
    versions = cache(lambda: rebuilt(cubin, folder))
    for name in sorted(kernel.name for kernel in parsed.kernels if kernel.name.startswith("work_")):
        yield "workloads", name, lambda name=name: try_workload(worker, versions(), name, report["launches"])
    # A cubin of the victims alone is quicker to audit and to repair.
    small = compile_cuda(SOURCE.read_text().partition("// Workloads")[0], f"sm_{arch}").binary
    victims = [
        kernel for kernel in read_cubin(memoryview(small)).kernels if kernel.name.startswith("victim_")
    ]
    words = [
        list(map(encoding.with_plain_control, encoding.as_integers(encoding.as_words(k.code))))
        for k in victims
    ]
    printed = texts_of([word for own in words for word in own], arch)
    for kernel, own in zip(victims, words, strict=True):
        texts = [printed[word] for word in own]
        yield (
            "audit",
            kernel.name,
            lambda kernel=kernel, texts=texts: try_audit(worker, small, kernel, texts, folder),
        )


def conclude(report: dict) -> int:
    parts = report["workloads"] | report["audit"]
    if not report["launches"]:
        print("SASS: no kernel ran, so nothing is claimed.")
    else:
        counts = sum((part["counts"] for part in report["audit"].values()), Counter())
        print(
            f"SASS on {report['device']['name']}. Unsafe edits:",
            ", ".join(f"{n} {k}" for k, n in sorted(counts.items())),
        )
        for name, part in report["workloads"].items():
            vendor = part["microseconds"]["vendor"]
            ratios = ", ".join(
                f"{key} {us / vendor:.2f}" for key, us in part["microseconds"].items() if key != "vendor"
            )
            print(
                f"  {name}: {'FAILED' if part['failures'] else 'same bits'}; vendor {vendor:.0f} us; {ratios}"
            )
    failures = [f"{name}: {failure}" for name, part in parts.items() for failure in part["failures"]]
    for line in (*failures[:40], *report["errors"]):
        print(f"  {line}")
    if failures:
        return 1
    return 0 if report["launches"] and not report["errors"] and counts["wrong and reported"] else 3


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("out", type=Path, metavar="OUT_DIR")
    path, started, worker = parser.parse_args().out / "sass.json", time.monotonic(), Worker()
    report = {"device": None, "launches": False, "workloads": {}, "audit": {}, "errors": [], "status": None}

    def save() -> None:
        write_over(
            path, json.dumps(report | {"seconds": round(time.monotonic() - started)}, indent=1).encode()
        )

    save()
    with tempfile.TemporaryDirectory() as folder:
        try:
            for section, name, carry_out in examine(worker, report, Path(folder)):
                try:
                    if time.monotonic() - started > SECONDS:
                        raise TimeoutError("the time ran out before it began")
                    result = carry_out()
                    # Where nothing is launched, every result is the same, and that shows nothing.
                    report[section] |= {name: result} if report["launches"] else {}
                except Exception as error:
                    report["errors"].append(f"{name}: {describe(error)}")
                save()
        except Exception as error:
            report["errors"].append(describe(error))
    worker.close()
    report["status"] = conclude(report)
    save()
    return report["status"]


if __name__ == "__main__":
    sys.exit(main())
