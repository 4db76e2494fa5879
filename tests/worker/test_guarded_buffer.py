import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from basalt_cert.worker.guarded_buffer import lay_out


@pytest.mark.parametrize("layout", ["dense", "transposed", "strided", "padded", "offset"])
@given(shape=st.lists(st.integers(1, 5), min_size=1, max_size=4), place=st.integers(0, 10**6))
def test_any_store_is_seen_and_is_told_inside_or_outside(layout, shape, place):
    values = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    guarded = lay_out(values, layout, indexed=False)
    assert np.array_equal(guarded.window.of(guarded.flat).view(np.float32), values)
    assert np.isnan(guarded.flat).sum() == guarded.flat.size - values.size
    assert guarded.damage(guarded.flat.copy()) == (False, False)
    for cell in (place % guarded.flat.size, guarded.window.offset + place % values.size):
        after = guarded.flat.copy()
        after[cell] = -1
        is_guard = bool(np.isnan(guarded.flat[cell]))
        assert guarded.damage(after) == (not is_guard, is_guard)
