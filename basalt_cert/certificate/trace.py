"""What a certificate keeps of a program's calls, so that two runs can be compared call by call.

The digests are short links of a chain, each over all that came before. So they show where two runs part, and
tell nobody a single token or weight.
"""

import base64
import hashlib
import zlib
from array import array

import numpy as np
from msgspec import Struct

from basalt_cert.judge.results import Record
from basalt_cert.numerics.draws import Draws
from basalt_cert.numerics.formats import Array, finite, is_real, wide
from basalt_cert.trials.recorded import Recorded

MOST_CALLS, _MOST_SKETCHES, _MOST_CHOICES = 200_000, 1024, 4096
_SKETCHED_CELLS = 32, 1 << 16  # the fewest and the most
_CHOICES = ("argmax", "argmin", "topk", "max", "min", "ArgMax", "ArgMin", "TopK")
HELD, FAILED, UNJUDGED = range(3)


class Choice(Struct, frozen=True, array_like=True):
    """A call that picks among values, such as the argmax that picks a token."""

    call: int
    link: int  # of the chain of all whole numbers so far
    margin: float  # between the last value that was picked and the next, beside the largest


class Sketch(Struct, frozen=True, array_like=True):
    """Two fixed random sums of a result, over its size. Those of two runs differ as the results do."""

    call: int
    sums: tuple[float, float]


class Trace(Record, frozen=True):
    places: tuple[tuple[str, str, str], ...]  # each op, dtype and module
    calls: str  # for each call: its place, its ending, and the links after its inputs and its results
    choices: tuple[Choice, ...]
    sketches: tuple[Sketch, ...]

    def rows(self) -> Array:
        packed = zlib.decompressobj().decompress(base64.b64decode(self.calls), 8 * MOST_CALLS)
        return np.frombuffer(packed, "<u2").reshape(-1, 4)


class Tracer:
    def __init__(self) -> None:
        self._chain, self._whole_numbers = hashlib.sha256(), hashlib.sha256()
        self._places: dict[tuple[str, str, str], int] = {}
        self._rows, self._choices, self._sketches = array("H"), list[Choice](), list[Sketch]()
        self._stride, self._signs = 1, Draws("sketch").signs((2, _SKETCHED_CELLS[1]))

    def add(self, call: Recorded, ending: int) -> None:
        number = len(self._rows) // 4
        if call.is_aside or number >= MOST_CALLS or len(self._places) >= 1 << 16:
            return
        self._rows.extend(
            [self._places.setdefault((call.op, call.dtype, call.module), len(self._places)), ending]
        )
        for side in (call.arrays, call.results):
            for packed in side:
                self._chain.update(zlib.crc32(packed.data).to_bytes(4))
                if packed.dtype.startswith("int"):
                    self._whole_numbers.update(packed.data)
            self._rows.append(int.from_bytes(self._chain.digest()[:2]))
        if not call.results:
            return
        is_choice = call.op.rpartition(".")[2] in _CHOICES and call.results[-1].dtype == "int64"
        if is_choice and is_real(values := call.arrays[0].array()) and len(self._choices) < _MOST_CHOICES:
            link = int.from_bytes(self._whole_numbers.digest()[:2])
            self._choices.append(Choice(number, link, _margin(values, call.results[-1].array().size)))
        if number % self._stride == 0:
            self._sketch(number, call.results[0].array())

    def _sketch(self, number: int, result: Array) -> None:
        if not is_real(result) or result.size < _SKETCHED_CELLS[0]:
            return
        values = finite(wide(result.ravel()[: _SKETCHED_CELLS[1]]))
        values = np.where(np.abs(values) < 1e30, values, 0)  # not a mask's lowest number
        if size := float(np.linalg.norm(values)):
            first, second = (float(f"{each:.11g}") for each in self._signs[:, : len(values)] @ values / size)
            self._sketches.append(Sketch(number, (first, second)))
        if len(self._sketches) > _MOST_SKETCHES:
            self._stride *= 2
            self._sketches = [each for each in self._sketches if each.call % self._stride == 0]

    def trace(self) -> Trace:
        calls = base64.b64encode(zlib.compress(np.array(self._rows, "<u2").tobytes())).decode()
        return Trace(
            places=tuple(self._places),
            calls=calls,
            choices=tuple(self._choices),
            sketches=tuple(self._sketches),
        )


def _margin(values: Array, picked: int) -> float:
    rows = -np.sort(-finite(wide(np.atleast_2d(values))).reshape(-1, np.atleast_1d(values).shape[-1]))
    count = max(picked // len(rows), 1)
    if count >= rows.shape[1]:
        return 1.0
    gaps = (rows[:, count - 1] - rows[:, count]) / np.maximum(np.abs(rows).max(1), 1e-30)
    return float(f"{gaps.min():.2g}")
