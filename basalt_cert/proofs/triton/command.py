"""Runs a program with the hook in it, and proves the launches that it wrote down."""

import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec
from msgspec.structs import replace

from basalt_cert.errors import InputError
from basalt_cert.processes import kill_tree
from basalt_cert.proofs.model import Finding, Proof, ProofVerdict
from basalt_cert.proofs.prove import prove_file

_HOOK = Path(__file__).with_name("hook")


class _Note(msgspec.Struct):
    """What the hook says of a launch, beside its proof file."""

    kernel: str
    called_at: str
    order: int
    outline: str  # a digest of all but what the buffers hold
    contents: dict[str, str]  # digests of that, by buffer, unless nothing has been written to it
    sources: dict[str, str] = {}
    assumptions: tuple[str, ...] = ()
    refusal: str = ""  # why there is no proof file
    doubt: str = ""  # why its integers may not be those that a GPU would have left


def prove_command(command: Sequence[str], arch: str, seconds: float, memory_mib: int) -> Iterator[Proof]:
    """A proof for each distinct launch; and an `unknown` one if launches may have gone unseen."""
    with tempfile.TemporaryDirectory(prefix="kcert-") as name:
        status = _run(command, arch, seconds, Path(name))
        notes = {
            path.parent: msgspec.json.decode(path.read_bytes(), type=_Note)
            for path in Path(name).glob("*/note.json")
        }
        done = list[tuple[_Note, Proof]]()
        for folder, note in sorted(notes.items(), key=lambda item: item[1].order):
            # A launch is not new for finding its own results where its outputs were empty.
            earlier = [
                proof
                for other, proof in done
                if other.outline == note.outline and other.contents.items() <= note.contents.items()
            ]
            if any(proof.verdict == "proved" for proof in earlier) and not note.doubt:
                continue
            proof = _prove_launch(folder, note, seconds, memory_mib)
            done.append((note, proof))
            if proof.findings not in [other.findings for other in earlier]:
                yield proof
    if status:
        how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        yield _unknown(
            command, "program_failed", f"The program {how}, so it may not have made all its launches."
        )
    elif not notes:
        yield _unknown(command, "no_launch", "The program launched no Triton kernel, so nothing is proved.")


def _run(command: Sequence[str], arch: str, seconds: float, folder: Path) -> int:
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(_HOOK), os.environ.get("PYTHONPATH")])),
        "KCERT_LAUNCHES": str(folder),
        "KCERT_ARCH": arch,
        "KCERT_SECONDS": str(seconds),
        "CUDA_VISIBLE_DEVICES": "",
        "TRITON_INTERPRET": "0",
        "TRITON_DISABLE_LINE_INFO": "0",
    }
    try:
        # What it prints goes to standard error, so that --json stays one document.
        process = subprocess.Popen(
            command, env=environment, stdin=subprocess.DEVNULL, stdout=sys.__stderr__, start_new_session=True
        )
    except OSError as error:
        hint = f"; write: kcert prove -- python {shlex.join(command)}" if command[0].endswith(".py") else ""
        raise InputError(f"{command[0]}: cannot be run: {error.strerror}{hint}") from error
    try:
        return process.wait()
    finally:
        kill_tree(process)


def _prove_launch(folder: Path, note: _Note, seconds: float, memory_mib: int) -> Proof:
    name = f"{note.kernel}, launched at {note.called_at}"
    if note.refusal:
        return _gave_up(name, "refused", "not_modelled", f"{note.refusal}.")
    try:
        proof = prove_file(folder / "launch.toml", seconds, memory_mib)
    except InputError as error:
        return _gave_up(name, "refused", "bad_launch", str(error).replace(f"{folder / 'launch.toml'}: ", ""))
    if note.doubt and proof.verdict in ("proved", "refuted"):
        return _gave_up(
            name, "unknown", "undecided", f"It is {proof.verdict} as it was launched here, but {note.doubt}."
        )
    return replace(
        proof,
        file=name,
        assumptions=proof.assumptions + note.assumptions,
        sources=note.sources | proof.sources,
    )


def _unknown(command: Sequence[str], kind: str, message: str) -> Proof:
    return _gave_up(shlex.join(command), "unknown", kind, message)


def _gave_up(name: str, verdict: ProofVerdict, kind: str, message: str) -> Proof:
    return Proof(
        file=name,
        kind="safety",
        verdict=verdict,
        summary=message,
        findings=(Finding(kind=kind, message=message),),
    )
