"""The prover's side of `prove_file`. The answer goes to a file, so that no print can spoil it."""

import os
import signal
import sys
import threading
from pathlib import Path

import msgspec

from basalt_cert.errors import InputError
from basalt_cert.proofs.kinds import prover, read_kind
from basalt_cert.proofs.model import Proof


class Answer(msgspec.Struct):
    """With neither field, memory ran out."""

    proof: Proof | None = None
    bad_input: str = ""


def serve() -> None:
    path, seconds, answer_file = Path(sys.argv[1]), float(sys.argv[2]), Path(sys.argv[3])
    del sys.argv[1:]  # Users' files may parse their arguments.
    threading.Thread(target=_die_with_parent, args=(os.dup(0),), daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    try:
        answer = Answer(proof=prover(read_kind(path)[0], path).prove(path, seconds))
    except InputError as error:
        answer = Answer(bad_input=str(error).encode(errors="backslashreplace").decode())
    except MemoryError:
        answer = Answer()
    answer_file.write_bytes(msgspec.json.encode(answer))
    os._exit(0)  # Freeing millions of terms takes seconds, and a user's thread may never end.


def _die_with_parent(lifeline: int) -> None:
    """The parent never writes to this pipe, and it closes however the parent ends."""
    os.read(lifeline, 1)
    if sys.platform != "win32":
        os.killpg(0, signal.SIGKILL)
    os._exit(1)
