"""Concrete inputs for a mover: labels to read its map, and bit patterns that only a plain copy preserves."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from basalt_cert.numerics.formats import Array, bits_of, storage
from basalt_cert.proofs.permutation.spec import Shape
from basalt_cert.proofs.permutation.tokens import OTHER, ZERO

RANDOM_ROUNDS = 6
_BASE = 64  # Whole numbers up to this are exact in every dtype, so labels are sent one digit at a time.


def label_digits(shape: Shape, dtype: str) -> Iterator[Array]:
    """Each cell's flat index, as digits from 1 up, the lowest first. Zero is left to mean padding."""
    rest = np.arange(math.prod(shape)).reshape(shape)
    while True:
        rest, digit = np.divmod(rest, _BASE)
        yield (digit + 1).astype(np.float32).astype(storage(dtype))
        if not rest.any():
            return


def read_map(function: Callable[[Array], Array], shape: Shape, dtype: str) -> Array:
    """The map of a function that is assumed to move values."""
    digits = np.stack([function(labels).astype(np.float64) for labels in label_digits(shape, dtype)])
    is_label = np.isin(digits, np.arange(1, _BASE + 1)).all(axis=0)
    weights = _BASE ** np.arange(len(digits))
    labels = np.tensordot(weights, np.where(is_label, digits - 1, 0).astype(np.int64), 1)
    return np.where(
        is_label & (labels < math.prod(shape)), labels, np.where((digits == 0).all(axis=0), ZERO, OTHER)
    )


def bit_patterns(shape: Shape, dtype: str, random: np.random.Generator) -> Iterator[Array]:
    """Ordinary numbers first, since they make the clearest witness; then any bits, and the special values."""
    kind = storage(dtype)
    unsigned, width = np.dtype(f"u{kind.itemsize}"), 8 * kind.itemsize
    if "float" in dtype:
        for _ in range(2):
            yield random.normal(0, 3, shape).astype(kind)
    sign, ones = 1 << width - 1, (1 << width) - 1
    specials = [0, sign, 1, sign | 1, ones, sign - 1]  # Zeros, subnormals, and NaNs with payloads.
    if "float" in dtype:
        infinity = int(bits_of(np.array([np.inf]).astype(kind))[0])
        specials += [infinity, sign | infinity, infinity - 1, sign | infinity - 1]
    for _ in range(RANDOM_ROUNDS):
        bits = random.integers(0, ones, shape, unsigned, endpoint=True)
        yield _quiet(bits.view(kind))
        yield _quiet(
            np.where(
                random.random(shape) < 0.5, bits, random.choice(np.array(specials, unsigned), shape)
            ).view(kind)
        )
    for special in specials:
        yield np.full(shape, special, unsigned).view(kind)


def _quiet(values: Array) -> Array:
    """With no signalling NaN, which even a move through a Python float would change."""
    if "float" not in values.dtype.name:
        return values
    quiet_nan = bits_of(np.array([np.nan]).astype(values.dtype)) << 1 >> 1
    with np.errstate(invalid="ignore"):
        return np.where(np.isnan(values), bits_of(values) | quiet_nan, bits_of(values)).view(values.dtype)


def moved(values: Array, sources: Array) -> Array:
    """What a map makes of the values."""
    return np.where(sources >= 0, bits_of(values).ravel()[np.maximum(sources, 0)], 0).view(values.dtype)


def poison_heap(like: Array) -> None:
    """Free some filled memory of the output's size, so that `np.empty` does not hold old answers."""
    for _ in range(2):
        blocks = [np.full(like.nbytes, 0xA5, np.uint8) for _ in range(8)]
        del blocks
