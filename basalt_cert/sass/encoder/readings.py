"""How nvdisasm reads loose words: the last word on whether an encoding is right."""

from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from basalt_cert.sass import encoding
from basalt_cert.sass.encoder.syntax import Statement, TextError, parse
from basalt_cert.sass.nvdisasm import listing

_BATCH = 200_000  # Words for one launch.


class Reading(NamedTuple):
    text: str
    statement: Statement  # With a branch's target as a distance.


def read_words(words: Iterable[int], arch: int) -> dict[int, Reading]:
    """For words with no schedule bits. Those that are no instruction are left out."""
    readings = {}
    for word, (address, text) in printed(words, arch).items():
        with suppress(TextError):
            readings[word] = Reading(text, parse(text).seen_from(address))
    return readings


def printed(words: Iterable[int], arch: int) -> dict[int, tuple[int, str]]:
    """The address that nvdisasm gave each word, and its text."""
    shown = [encoding.with_printable_control(word) for word in dict.fromkeys(words)]
    return {
        word & ~encoding.SCHEDULE_BITS: line
        for first in range(0, len(shown), _BATCH)
        for word, line in listing(shown[first : first + _BATCH], arch).items()
        if "INVALID" not in line[1] and "???" not in line[1]
    }
