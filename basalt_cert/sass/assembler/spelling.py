"""How to write a word so that it assembles to itself."""

from dataclasses import dataclass

from basalt_cert.sass.assembler.fields import bits_text
from basalt_cert.sass.encoder.encode import guesses
from basalt_cert.sass.encoder.readings import Reading
from basalt_cert.sass.encoder.syntax import Statement


@dataclass(frozen=True, slots=True)
class Spelling:
    word: int  # With no control fields.
    text: str
    statement: Statement | None = None  # Absent if the text is only `.word` and the bits.
    bits: str = ""  # Those that the text does not show.
    remark: str = ""

    def as_raw(self) -> "Spelling":
        return _raw(self.word, self.text)


def spell(word: int, reading: Reading | None, arch: int) -> Spelling:
    found = guesses(reading.statement, arch) if reading else []
    # With several guesses, the assembler might find more than one of them right.
    if not reading or len(found) != 1:
        return _raw(word, reading.text if reading else "")
    unshown = found[0].unprinted | found[0].word ^ word
    return Spelling(word, reading.text, reading.statement, bits_text(word, unshown))


def _raw(word: int, remark: str) -> Spelling:
    return Spelling(word, f".word {word:#034x}", remark=remark)
