import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from basalt_cert.numerics.formats import BFLOAT16, E4M3, E5M2, FLOAT16, quantum, wide

each_small_format = pytest.mark.parametrize("format", [FLOAT16, BFLOAT16, E4M3, E5M2], ids=lambda f: f.name)


def positive_numbers(format):
    size = format.dtype.itemsize
    with np.errstate(invalid="ignore"):
        values = wide(np.arange(1 << 8 * size - 1, dtype=f"u{size}").view(format.dtype))
    return values[np.isfinite(values)]


@each_small_format
def test_its_limits_and_spacing_are_those_of_its_bit_patterns(format):
    numbers = positive_numbers(format)
    assert (format.least, format.largest) == (numbers[1], numbers[-1])
    assert format.is_subnormal(numbers).sum() == 2 ** (format.bits - 1) - 1
    assert np.array_equal(format.ulp(numbers[:-1]), np.diff(numbers))


@each_small_format
def test_every_tie_rounds_to_even_and_its_neighbours_to_nearest(format):
    numbers = positive_numbers(format)
    below, above = numbers[:-1], numbers[1:]
    ties = (below + above) / 2
    assert np.array_equal(format.round(ties), np.where(np.arange(len(ties)) % 2, above, below))
    assert np.array_equal(format.round(np.nextafter(ties, 0)), below)
    assert np.array_equal(format.round(-np.nextafter(ties, np.inf)), -above)


@given(st.lists(st.integers(-1000, 1000)), st.integers(-100, 100))
def test_the_quantum_is_the_largest_power_of_two_that_divides_all(multiples, exponent):
    assert quantum(np.ldexp([*multiples, 3.0, 0.0], exponent)) == 2.0**exponent
