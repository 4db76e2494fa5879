"""ONNX's ops, on the cases of its own tests. A call's `module` is the contract that it serves."""

import copy
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np
from msgspec.structs import replace
from onnx import AttributeProto, TensorProto, defs, helper, numpy_helper, shape_inference
from onnx.backend.test.case.node import collect_testcases

from basalt_cert.numerics.draws import Draws
from basalt_cert.numerics.formats import FORMATS, Array, is_real, name_of, storage
from basalt_cert.ops.examples.values import Nature, nature_of, new_values
from basalt_cert.stacks.libraries import libraries
from basalt_cert.trials.recorded import Recorded
from basalt_cert.worker.onnx_models import model_of, recorded
from basalt_cert.worker.protocol import RunOwnOp

VALUES, SHAPES, SPECIALS = "C-PRC-01", "C-CMP-03", "C-EXC-01"
_CASES = {"quick": 8, "standard": 40, "thorough": 1000}
_OTHER_ATTRIBUTES = {"quick": 1, "standard": 3, "thorough": 100}  # for each case
_RANDOM = ("Bernoulli", "Dropout", "Multinomial", "Random")
_TRANSFORMS = ("DFT", "STFT")  # Their errors go by the whole signal, which the reference does not show.
_OPSET = 24  # at most: ONNX writes its cases for versions that no runtime has yet
_MOST_ELEMENTS = 2048  # ONNX's evaluator walks some ops cell by cell.
_LONG = 35  # a vector's lanes twice over, and a tail
_SWITCHES = (
    *("align_corners", "antialias", "ceil_mode", "count_include_pad", "exclude_outside"),
    *("exclusive", "fmod", "is_causal", "interleaved", "keepdims", "largest", "linear_before_reset"),
    *("noop_with_empty_axes", "reverse", "select_last_index", "transA", "transB", "upper"),
)
# ONNX leaves open what an integer that overflows becomes.
_CANNOT_OVERFLOW = (
    *("Abs", "ArgMax", "ArgMin", "BitwiseAnd", "BitwiseNot", "BitwiseOr", "BitwiseXor", "Clip", "Div"),
    *("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Max", "MaxPool", "Min", "Mod", "Neg"),
    *("ReduceMax", "ReduceMin", "Relu", "Sign", "TopK"),
)
_MAY_OVERFLOW = ("Add", "CumSum", "Mul", "Pow", "ReduceSum", "Sub")
_ON_ANY_INTEGERS = (*_CANNOT_OVERFLOW, *_MAY_OVERFLOW, "Concat", "Pad", "Transpose")


def _is_plain(case: Any) -> bool:
    [node, *others], [(inputs, outputs), *_] = case.model.graph.node, case.data_sets
    arrays = (*inputs, *outputs)
    has_numbers = all(
        isinstance(x, np.ndarray | np.generic) and (is_real(x) or x.dtype.kind in "biu") for x in arrays
    )
    has_branches = any(each.type == AttributeProto.GRAPH for each in node.attribute)
    is_odd = (
        others
        or node.domain
        or has_branches
        or "expanded" in case.name
        or "qk_matmul" in case.name  # Those scores show a runtime's own stand-in for -Inf.
        or node.op_type.startswith(_RANDOM + _TRANSFORMS)
    )
    return bool(inputs and has_numbers and not is_odd and all(y.size for y in outputs) and _opset_of(case))


def _opset_of(case: Any) -> int:
    """One that runtimes have, if the case means the same in it. It is 0 if the case may not."""
    [node], own = case.model.graph.node, int(case.model.opset_import[0].version)
    if own <= _OPSET or not defs.has(node.op_type, _OPSET):
        return own
    old, new = (defs.get_schema(node.op_type, version) for version in (_OPSET, own))
    changed = {
        name
        for name, formal in new.attributes.items()
        if name not in old.attributes or old.attributes[name].description != formal.description
    }
    if changed - {"perm"}:  # Only the wording of Transpose's has.
        return 0 if changed & {each.name for each in node.attribute} else _OPSET
    return _OPSET if old.doc == new.doc else 0


def _as_array(x: Any) -> Any:
    return numpy_helper.to_array(x) if isinstance(x, TensorProto) else x


@cache
def _by_name() -> dict[str, list[Any]]:
    found = defaultdict(list)
    for case in (each for each in collect_testcases(None) if each.model.graph.node):
        case.data_sets = [[list(map(_as_array, side)) for side in case.data_sets[0]]]
        if _is_plain(case):
            found[f"onnx.{case.model.graph.node[0].op_type}"].append(case)
    return dict(found)


def names() -> list[str]:
    return sorted(_by_name())


def calls_of(order: RunOwnOp) -> Iterator[Recorded]:
    """Before each case's calls comes its published result, which has no `module`, to try the reference on."""
    run = import_module(libraries()[order.spec.kind].module).onnx_runner(order.spec, order.device)
    cases, draws = _by_name()[order.op], Draws(f"{order.op}/{order.seed}")
    cases = [case for case in cases if case.data_sets[0][0][0].size <= _MOST_ELEMENTS] or cases[:1]
    cases = [case for case in cases if _in_dtype(_inputs_of(case), case.model.graph.node[0], order.dtype)]
    step = -(-len(cases) // _CASES[order.level]) or 1
    for case in cases[order.seed % step :: step]:
        [node], [(_, published)], given = case.model.graph.node, case.data_sets, _inputs_of(case)
        outputs, opset = list(filter(None, node.output)), _opset_of(case)
        yield recorded(order.op, "", [node], opset, given, outputs, list(map(np.asarray, published)))
        for contract, varied, values in _variations(
            node, opset, _in_dtype(given, node, order.dtype), order, draws
        ):
            with suppress(Exception):  # A runtime that refuses an op has given no wrong result.
                model = model_of([varied], values, outputs, [helper.make_opsetid("", opset)])
                shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
                results = run(model, {each.name: values[each.name] for each in model.graph.input})
                found = recorded(order.op, "", [varied], opset, values, outputs, results)
                yield replace(found, module=contract)


def _inputs_of(case: Any) -> dict[str, Array]:
    pairs = zip(case.model.graph.input, case.data_sets[0][0], strict=True)
    return {each.name: np.asarray(x) for each, x in pairs}


def _in_dtype(given: Mapping[str, Array], node: Any, dtype: str) -> dict[str, Array]:
    """Its inputs of the first one's type take that dtype. It is empty if the case cannot be had so."""
    given = {name: x.astype(np.float32) if x.dtype == np.float64 else x for name, x in given.items()}
    own = name_of(given[node.input[0]].dtype)
    if dtype == own:
        return given
    if dtype in FORMATS and own == "float32":
        return {name: FORMATS[dtype].store(x) if x.dtype == np.float32 else x for name, x in given.items()}
    if node.op_type == "Sub" and storage(dtype).kind == "u":
        return {}
    if dtype in FORMATS or node.op_type not in _ON_ANY_INTEGERS or storage(dtype).kind not in "iu":
        return {}
    formals = defs.get_schema(node.op_type).inputs
    types = {name: formals[min(place, len(formals) - 1)].type_str for place, name in enumerate(node.input)}
    return {
        name: np.asarray(np.ceil(np.abs(x).clip(1, 11)), dtype) if types[name] == formals[0].type_str else x
        for name, x in given.items()
    }


def _variations(
    node: Any, opset: int, given: dict[str, Array], order: RunOwnOp, draws: Draws
) -> Iterator[tuple[str, Any, dict[str, Array]]]:
    first = node.input[0]
    yield VALUES, node, given
    if (nature := nature_of(given[first])) is not Nature.KEPT:
        given = {**given, first: new_values(given[first], nature, draws)}
        yield VALUES, node, given
    if node.op_type == "Cast" and order.dtype == "float32":  # ONNX's own cases have no cast to an integer.
        for to, bits in ((TensorProto.INT32, 30), (TensorProto.INT64, 62)):
            x = (np.exp2(draws.uniform((_LONG,), 0, bits)) * draws.signs((_LONG,))).astype(np.float32)
            yield VALUES, helper.make_node("Cast", node.input, node.output, to=to), {first: x}
    others = list(_with_other_attributes(node, opset))
    for place in draws.words((len(others),)).argsort()[: _OTHER_ATTRIBUTES[order.level]]:
        yield VALUES, others[place], given
    if 0 < given[first].size * _LONG <= _MOST_ELEMENTS * 2 and given[first].ndim and not _has_indices(node):
        given = _lengthened(given, given[first].shape[-1], draws)
        if nature is not Nature.KEPT:  # so that there are no ties
            given[first] = new_values(given[first], nature, draws)
        yield SHAPES, node, given
    if given[first].dtype.kind in "iu" and node.op_type in _CANNOT_OVERFLOW:
        alike = [name for name in node.input[:2] if name and given[name].dtype == given[first].dtype]
        data = alike[:1] if node.op_type.startswith(("Clip", "Reduce", "TopK")) else alike
        yield VALUES, node, given | {name: _over_whole_range(given[name], draws) for name in data}
    if large := _with_large_results(node, given, draws):
        yield VALUES, node, given | large
    if nature is Nature.FREE:
        planted = given[first].copy()
        planted.flat[planted.size // 2] = np.nan
        yield SPECIALS, node, {**given, first: planted}


def _with_other_attributes(node: Any, opset: int) -> Iterator[Any]:
    """Each with one switch of the op's schema the other way."""
    own = {each.name: each.i for each in node.attribute}
    for name, formal in sorted(defs.get_schema(node.op_type, opset).attributes.items()):
        if name in _SWITCHES:
            other = copy.deepcopy(node)
            del other.attribute[:]
            other.attribute.extend(each for each in node.attribute if each.name != name)
            other.attribute.append(helper.make_attribute(name, 1 - own.get(name, formal.default_value.i)))
            yield other


def _has_indices(node: Any) -> bool:
    """Repeated, they would collide."""
    return bool(node.op_type.startswith(("Scatter", "MaxUnpool", "TensorScatter")))


def _lengthened(given: Mapping[str, Array], length: int, draws: Draws) -> dict[str, Array]:
    """Each last axis of that length, in a tensor of the first one's dtype."""
    dtype = next(iter(given.values())).dtype
    return {
        name: x[..., draws.integers((_LONG,), 0, length)]
        if x.shape[-1:] == (length,) and x.dtype == dtype
        else x
        for name, x in given.items()
    }


def _with_large_results(node: Any, given: Mapping[str, Array], draws: Draws) -> dict[str, Array]:
    """Operands for which an integer result has more bits than a float holds, and yet does not overflow."""
    first, x = node.input[0], given[node.input[0]]
    if node.op_type not in _MAY_OVERFLOW or x.dtype not in (np.int32, np.int64):
        return {}
    bits = 8 * x.itemsize - 2
    if node.op_type == "Pow":  # Libraries may work it out in float64.
        exponent = given[node.input[1]]
        base = draws.integers(x.shape, 2, int(2 ** (min(bits, 50) / 7))).astype(x.dtype)
        return {first: base, node.input[1]: np.full_like(exponent, 7)} if exponent.dtype.kind == "i" else {}
    return {first: _over_whole_range(x, draws) >> (x.size.bit_length() + 4)}


def _over_whole_range(like: Array, draws: Draws) -> Array:
    """But for the lowest number, which has no negative, and a 0 to divide by."""
    values = draws.words((like.size, 2)).astype(np.uint32).view(np.uint64).astype(like.dtype).ravel()
    values[1::2] >>= draws.integers(values[1::2].shape, 0, 8 * like.itemsize - 1).astype(like.dtype)
    values[2::4] >>= 4 * like.itemsize - 1  # near the sign bit of a word half as wide
    values[(values == 0) | (values == np.iinfo(like.dtype).min)] = np.iinfo(like.dtype).max
    return values.reshape(like.shape)
