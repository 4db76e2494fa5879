"""ONNX's ops, on the cases of its own tests. A call's `module` is the contract that it serves."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np
from msgspec.structs import replace
from onnx import AttributeProto, helper
from onnx.backend.test.case.node import collect_testcases

from basalt_cert.numerics.draws import Draws
from basalt_cert.numerics.formats import FORMATS, Array, is_real, name_of
from basalt_cert.ops.examples.values import Nature, nature_of, new_values
from basalt_cert.stacks.libraries import libraries
from basalt_cert.trials.recorded import Recorded
from basalt_cert.worker.onnx_models import model_of, recorded
from basalt_cert.worker.protocol import RunOwnOp

VALUES, SPECIALS = "C-PRC-01", "C-EXC-01"
_CASES = {"quick": 8, "standard": 40, "thorough": 1000}
_RANDOM = ("Bernoulli", "Dropout", "Multinomial", "Random")
_TRANSFORMS = ("DFT", "STFT")  # Their errors go by the whole signal, which the reference does not show.
_OPSET = 24  # at most: ONNX writes its cases for versions that no runtime has yet
_MOST_ELEMENTS = 2048  # ONNX's evaluator walks some ops cell by cell.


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
        or node.op_type.startswith(_RANDOM + _TRANSFORMS)
    )
    return bool(inputs and has_numbers and not is_odd and all(y.size for y in outputs))


@cache
def _by_name() -> dict[str, list[Any]]:
    found = defaultdict(list)
    for case in filter(_is_plain, (each for each in collect_testcases(None) if each.model.graph.node)):
        found[f"onnx.{case.model.graph.node[0].op_type}"].append(case)
    return dict(found)


def names() -> list[str]:
    return sorted(_by_name())


def calls_of(order: RunOwnOp) -> Iterator[Recorded]:
    """Before each case's calls comes its published result, which has no `module`, to try the reference on."""
    run = import_module(libraries()[order.spec.kind].module).onnx_runner(order.spec, order.device)
    cases, draws = _by_name()[order.op], Draws(f"{order.op}/{order.seed}")
    cases = [case for case in cases if case.data_sets[0][0][0].size <= _MOST_ELEMENTS] or cases[:1]
    step = -(-len(cases) // _CASES[order.level])
    for case in cases[order.seed % step :: step]:
        [node], [(inputs, published), *_] = case.model.graph.node, case.data_sets
        given = {each.name: np.asarray(x) for each, x in zip(case.model.graph.input, inputs, strict=True)}
        outputs, opset = list(filter(None, node.output)), min(case.model.opset_import[0].version, _OPSET)
        yield recorded(order.op, "", [node], opset, given, outputs, list(map(np.asarray, published)))
        for contract, values in _variations(given, order.dtype, draws):
            with suppress(Exception):  # A runtime that refuses an op has given no wrong result.
                model = model_of([node], values, outputs, [helper.make_opsetid("", opset)])
                results = run(model, {each.name: values[each.name] for each in model.graph.input})
                yield replace(
                    recorded(order.op, "", [node], opset, values, outputs, results), module=contract
                )


def _variations(
    given: Mapping[str, Array], dtype: str, draws: Draws
) -> Iterator[tuple[str, dict[str, Array]]]:
    first = next(iter(given))
    given = {name: x.astype(np.float32) if x.dtype == np.float64 else x for name, x in given.items()}
    if dtype != "float32":
        if name_of(given[first].dtype) != "float32" or dtype not in FORMATS:
            return
        given = {name: FORMATS[dtype].store(x) if x.dtype == np.float32 else x for name, x in given.items()}
    yield VALUES, dict(given)
    if (nature := nature_of(given[first])) is not Nature.KEPT:
        yield VALUES, {**given, first: new_values(given[first], nature, draws)}
    if nature is Nature.FREE:
        planted = given[first].copy()
        planted.flat[planted.size // 2] = np.nan
        yield SPECIALS, {**given, first: planted}
