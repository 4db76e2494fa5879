"""The references of ONNX's nodes: ONNX's own evaluator in float64, taken to be right to a few roundings."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np
from onnx import NodeProto, helper
from onnx.reference import ReferenceEvaluator

from basalt_cert.numerics.formats import FORMATS, is_real, name_of, wide
from basalt_cert.numerics.spread.arrays import Replayed, as_log_of_sum, opaque, replayed
from basalt_cert.trials.onnx_pools import pooled
from basalt_cert.trials.recorded import Recorded, Step

# These run on a replay's own arrays, whose rounding is known step by step, and whose near ties go both ways.
_BY_STEPS: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "MatMul": np.matmul,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Equal": np.equal,
    "Floor": np.floor,
    "Ceil": np.ceil,
    "Round": np.rint,
    "Erf": np.frompyfunc(math.erf, 1, 1),
}
_LOGS_OF_SUMS = ("LogSoftmax", "ReduceLogSum", "ReduceLogSumExp", "SoftmaxCrossEntropyLoss")
_GATED = ("GRU", "LSTM", "RNN")  # As in the logarithm of a sum, what 1 - gate leaves has an absolute error.
# From this input on, real numbers say what the op does, and are not what it works on.
_FIRST_SETTING, _MOST_SETTINGS = {"Pow": 1, "Resize": 1, "Upsample": 1, "OneHot": 1}, 8
_EXACT = """Abs Clip Concat Expand Flatten Gather GatherElements GatherND Identity Max MaxPool Min Neg Pad
    ReduceMax ReduceMin Relu Reshape Shape Slice Split Squeeze Tile Transpose Trilu Unsqueeze Where"""


@lru_cache(4096)
def _evaluator(serialised: bytes, opset: int) -> tuple[Any, Any]:
    node = NodeProto.FromString(serialised)
    inputs, outputs = (
        [helper.make_empty_tensor_value_info(name) for name in dict.fromkeys(names) if name]
        for names in (node.input, node.output)
    )
    graph = helper.make_graph([node], "node", inputs, outputs)
    return node, ReferenceEvaluator(graph, opsets={"": opset, node.domain: opset if not node.domain else 1})


def _evaluated(node: Any, evaluator: Any, *args: Any) -> tuple[Any, ...]:
    """Every real operand in float64, since the evaluator wants one dtype."""
    plain = [np.asarray(arg, np.float64 if is_real(arg) else None) for arg in args]
    return tuple(evaluator.run(None, dict(zip(filter(None, node.input), plain, strict=True))))


def _log_softmax(axis: int, x: Any) -> tuple[Any]:
    shifted = np.asarray(x, np.float64) - np.max(x, axis, keepdims=True)
    return (shifted - np.log(np.exp(shifted).sum(axis, keepdims=True)),)


def _run_step(step: Step, args: Sequence[Any]) -> Sequence[Any]:
    node, evaluator = _evaluator(step.options["node"], step.options["opset"])
    held = next((arg.held for arg in args if isinstance(arg, Replayed)), "")
    evaluate = partial(_evaluated, node, evaluator)
    if node.op_type == "Cast" and held:
        code = next(each.i for each in node.attribute if each.name == "to")
        return [args[0].astype(helper.tensor_dtype_to_np_dtype(code))]
    if node.op_type in _BY_STEPS and held:
        return [_BY_STEPS[node.op_type](*args)]
    if node.op_type == "LogSoftmax" and step.options["opset"] >= 13:  # The evaluator's own underflows.
        evaluate = partial(_log_softmax, next((each.i for each in node.attribute if each.name == "axis"), -1))
    if node.op_type in ("MaxPool", "AveragePool"):
        given = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        evaluate = partial(pooled, node.op_type, given, step.options["opset"])
    if held and node.op_type not in _EXACT.split():
        found: Sequence[Any] = opaque(evaluate, *args)
        return list(map(as_log_of_sum, found)) if node.op_type in _LOGS_OF_SUMS + _GATED else found
    return [_as_held(np.asarray(each), held) for each in evaluate(*args)]


def _as_held(result: Any, held: str) -> Any:
    if name_of(result.dtype) not in FORMATS:
        return result
    return replayed(result.astype(np.float64), held or name_of(result.dtype))


def _setting(call: Recorded, number: int, value: Any) -> Any:
    """As plain numbers, which no replay moves. A power of 2.0000001 would be NaN below zero."""
    is_constant = number < len(call.arrays) and is_real(value) and value.size <= _MOST_SETTINGS
    return wide(call.arrays[number].array()).tolist() if is_constant else value


def reference_of(call: Recorded) -> Callable[..., list[Any]]:
    def reference(*arrays: Any) -> list[Any]:
        values = list(arrays)
        for step in call.steps:
            numbers = [each["value"] for each in step.args]
            first = _FIRST_SETTING.get(step.op.removeprefix("onnx."), len(numbers))
            args = [values[n] for n in numbers[:first]] + [
                _setting(call, n, values[n]) for n in numbers[first:]
            ]
            values += _run_step(step, args)[: step.results]
        # The model says which dtype each result has, and the runtime has checked that.
        found = zip((values[number] for number in call.outputs), call.results, strict=True)
        return [
            replayed(np.asarray(y).view(np.ndarray), own.dtype) if is_real(y) else np.asarray(y, own.dtype)
            for y, own in found
        ]

    return reference
