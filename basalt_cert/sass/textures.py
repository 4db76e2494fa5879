"""The widths of texture and surface operands, which follow from the dimensions, options and channel mask."""

import re

TEXTURES = {"TEX", "TLD", "TLD4", "TXD"}
SURFACES = {"SULD", "SUST"}

_DIMENSIONS = re.compile(r"(ARRAY_)?(?:([123])D|CUBE)(_ARRAY)?")
_FURTHER_ARGUMENTS = {"B", "LL", "LB", "AOFFI", "DC", "MS"}  # A handle, a level, offsets, a depth, a sample.


def coordinates(words: tuple[str, ...]) -> int:
    match = next(filter(None, map(_DIMENSIONS.fullmatch, words)), None)
    return int(match[2] or 3) + bool(match[1] or match[3]) if match else 1


def texture_width(name: str, modifiers: tuple[str, ...], fields: tuple[str, ...], position: int) -> int:
    """The operands are the later two channels, the first two, two runs of arguments, and the handle."""
    if position < 2:
        channels = int(fields[-1], 16).bit_count() if fields[-1].startswith("0x") else 4
        held = min(2, channels) if position else max(0, channels - 2)
        return (held + 1) // 2 if "F16" in modifiers else held
    if position > 3 or any(field.startswith("UR") for field in fields[2 : position + 1]):
        has_offset = bool(re.search(r"UR\w+,0x", ",".join(fields)))
        return 2 if name != "TLD" or has_offset else 1
    first, second = coordinates(fields), len(_FURTHER_ARGUMENTS.intersection(modifiers))
    if name == "TXD":
        first, second = first + second, 2 * (first - any("ARRAY" in field for field in fields))
    elif "SCR" in modifiers:  # The arguments are shared evenly between the two runs.
        first, second = (first + second + 1) // 2, (first + second) // 2
    return first if position == 2 else second
