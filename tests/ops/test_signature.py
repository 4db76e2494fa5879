import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from basalt_cert.errors import InputError
from basalt_cert.ops.domain import parse_domain
from basalt_cert.ops.signature import parse_inputs

TOKENS = [
    "[",
    "]",
    ",",
    "R",
    "N",
    "2",
    "0",
    "*",
    "/",
    "-",
    " in ",
    "..",
    "int64",
    "bool",
    "(",
    ")",
    "1e999",
    "é",
]
VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.sampled_from(["N", "R", "1..4", "4..1", "dense"]),
    lambda inner: (
        st.lists(inner) | st.dictionaries(st.sampled_from(["min", "max", "multiple_of", "x"]), inner)
    ),
    max_leaves=4,
)


def test_a_signature_gives_dtypes_shapes_and_ranges():
    x, index, eps = parse_inputs({"x": "[R, 2*N, 3]", "index": "int64[R] in 0..N-1", "eps": [1e-5, 1e-6]})
    sizes = {"R": 4, "N": 5}
    assert (x.dtype, x.shape(sizes)) == ("", (4, 10, 3))
    assert (index.dtype, [limit(sizes) for limit in index.limits]) == ("int64", [0, 4])
    assert eps.values == (1e-5, 1e-6)


@settings(max_examples=500)
@given(st.lists(st.sampled_from(TOKENS), max_size=5), st.lists(st.sampled_from(TOKENS), max_size=5))
def test_no_signature_crashes_the_parser(inside, after):
    with contextlib.suppress(InputError):
        assert parse_inputs({"x": f"[{''.join(inside)}]{''.join(after)}"})[0].is_tensor


@settings(max_examples=300)
@given(st.dictionaries(st.sampled_from(["R", "N", "eps", "layouts", "Z"]), VALUES))
def test_no_domain_crashes_the_parser_or_allows_nothing(said):
    with contextlib.suppress(InputError):
        assert all(limit.sizes for limit in parse_domain(said, ("R", "N"), ("eps",)).axes.values())


@pytest.mark.parametrize(
    "inputs", [{f"x{n}": "[N]" for n in range(33)}, {"x": f"[{'N,' * 9}]"}, {"x": f"[{'(' * 10_000}N]"}]
)
def test_a_signature_past_a_limit_is_refused(inputs):
    with pytest.raises(InputError, match=r"limit|1 to 32"):
        parse_inputs(inputs)


@pytest.mark.parametrize(
    "parse",
    [
        lambda: parse_inputs({"x": "[N] in 0" + " " * 10**6}),
        lambda: parse_domain({"N": range(1, 10**12)}, ("N",), ()),
        lambda: parse_domain({"eps": [0.0] * 1001}, ("N",), ("eps",)),
    ],
)
def test_what_is_past_a_limit_is_refused(parse):
    with pytest.raises(InputError, match="1,000"):
        parse()
