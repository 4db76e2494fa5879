"""Runs an ONNX file on a runtime: node by node, and then whole, as the runtime optimises it."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnx
from msgspec.structs import replace
from onnx import helper, numpy_helper

from basalt_cert.devices.model import Device
from basalt_cert.errors import InputError, describe
from basalt_cert.numerics.draws import Draws
from basalt_cert.numerics.formats import FORMATS, Array, is_real, name_of
from basalt_cert.privacy import printable_everywhere
from basalt_cert.stacks.libraries import libraries
from basalt_cert.stacks.model import StackSpec
from basalt_cert.trials.recorded import Packed, Recorded, Step, Weights
from basalt_cert.user_files import Dependencies
from basalt_cert.worker.protocol import ModelEnd

OPTIMISED = "onnx.optimised"
_OPEN_SIZES = (2, 7, 8, 12)  # for axes that the file leaves open; the first is the batch
Runner: TypeAlias = Callable[[Any, Mapping[str, Array]], Sequence[Array]]


def calls_of(
    path: Path, runtime: StackSpec, device: Device, seed: int
) -> Iterator[Recorded | Weights | ModelEnd]:
    try:
        model = onnx.load(path)
    except Exception as error:
        raise InputError(f"{path}: is no ONNX model that can be read ({describe(error)[:200]})") from error
    if not model.graph.node:
        raise InputError(f"{path}: is no ONNX model, or has no node")
    stack = import_module(libraries()[runtime.kind].module)
    run: Runner = stack.onnx_runner(runtime, device)
    weights = {each.name: numpy_helper.to_array(each) for each in model.graph.initializer}
    yield Weights(hashlib.sha256(b"".join(each.tobytes() for each in weights.values())).hexdigest())
    inputs, versions = _inputs(model, weights, seed), {runtime.kind: stack.VERSION}
    values, opset = (
        weights | inputs,
        max(e.version for e in model.opset_import if e.domain in ("", "ai.onnx")),
    )
    try:
        for node in model.graph.node:
            yield from _node_by_itself(node, model, opset, values, run)
        results = run(model, inputs)
    except Exception as error:
        problem = f"{runtime.kind} could not run it ({describe(error)[:200]})"
        yield ModelEnd(Dependencies({}, versions, {}), printable_everywhere(problem))
        return
    computed = [node for node in model.graph.node if node.op_type != "Constant"]
    yield recorded(
        OPTIMISED, "", computed, opset, values, [each.name for each in model.graph.output], results
    )
    yield ModelEnd(Dependencies({}, versions, {}))


def _inputs(model: Any, weights: Mapping[str, Array], seed: int) -> dict[str, Array]:
    """Whole numbers are ones in a mask, and otherwise small, so that they are in range as indices."""
    draws, sizes, inputs = Draws(f"onnx/{seed}"), dict[object, int](), {}
    tables = {
        node.input[1]: len(weights[node.input[0]]) for node in model.graph.node if _is_lookup(node, weights)
    }
    for each in (each for each in model.graph.input if each.name not in weights):
        kind = each.type.tensor_type
        if not kind.elem_type or kind.elem_type == onnx.TensorProto.STRING:
            raise InputError(f"the model's input {each.name} is no tensor of numbers")
        shape = tuple(
            dim.dim_value
            if dim.dim_value > 0
            else sizes.setdefault(dim.dim_param or axis, _open_size(axis, kind))
            for axis, dim in enumerate(kind.shape.dim)
        )
        dtype = helper.tensor_dtype_to_np_dtype(kind.elem_type)
        if name_of(dtype) in FORMATS:
            inputs[each.name] = draws.normal(shape).astype(dtype)
        else:
            low = int("mask" in each.name.lower())
            inputs[each.name] = draws.integers(shape, low, tables.get(each.name, 2)).astype(dtype)
    return inputs


def _open_size(axis: int, kind: Any) -> int:
    """An image must be large enough for a network's strides."""
    return 64 if axis > 1 and len(kind.shape.dim) == 4 else _OPEN_SIZES[min(axis, len(_OPEN_SIZES) - 1)]


def _is_lookup(node: Any, weights: Mapping[str, Array]) -> bool:
    return bool(
        node.op_type == "Gather" and node.input[0] in weights and not any(a.i for a in node.attribute)
    )


def model_of(nodes: Sequence[Any], values: Mapping[str, Array], outputs: Sequence[str], opsets: Any) -> Any:
    """Real values are its inputs. Whole numbers are constants, since runtimes need shapes and axes early."""
    made = {name for node in nodes for name in node.output}
    taken = [
        name for name in dict.fromkeys(n for node in nodes for n in node.input) if name and name not in made
    ]
    given = [name for name in taken if is_real(values[name]) and values[name].size > 4] or taken[:1]
    graph = helper.make_graph(
        nodes,
        "part",
        [
            helper.make_tensor_value_info(
                n, helper.np_dtype_to_tensor_dtype(values[n].dtype), values[n].shape
            )
            for n in given
        ],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
        [numpy_helper.from_array(values[name], name) for name in taken if name not in given],
    )
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def _node_by_itself(
    node: Any, whole: Any, opset: int, values: dict[str, Array], run: Runner
) -> Iterator[Recorded]:
    """Its inputs are what the runtime gave for the nodes before. Its results are added to `values`."""
    outputs = list(filter(None, node.output))
    if node.op_type == "Constant":
        value = helper.get_attribute_value(node.attribute[0])
        is_tensor = isinstance(value, onnx.TensorProto)
        whole_or_real = np.float32 if "float" in node.attribute[0].name else np.int64
        values[outputs[0]] = numpy_helper.to_array(value) if is_tensor else np.array(value, whole_or_real)
        return
    if any(each.type == onnx.AttributeProto.GRAPH for each in node.attribute):
        raise ValueError(f"kcert does not follow the branches of {node.op_type}")
    part = model_of([node], values, outputs, whole.opset_import)
    part.functions.extend(whole.functions)
    results = run(part, {each.name: values[each.name] for each in part.graph.input})
    found = recorded(f"onnx.{node.op_type}", node.name, [node], opset, values, outputs, results)
    values.update(zip(outputs, results, strict=True))
    is_draw = node.op_type.startswith(("Random", "Bernoulli", "Multinomial"))
    if found.results:  # Nothing was computed for an empty one.
        yield replace(found, is_draw=is_draw)


def recorded(
    op: str,
    module: str,
    nodes: Sequence[Any],
    opset: int,
    values: Mapping[str, Array],
    outputs: Sequence[str],
    results: Sequence[Array],
) -> Recorded:
    made = [name for node in nodes for name in node.output if name]
    used, inside = dict.fromkeys([*(name for node in nodes for name in node.input), *outputs]), {"", *made}
    taken = [name for name in used if name not in inside]
    numbers = {name: number for number, name in enumerate([*taken, *made])}
    steps = tuple(
        Step(
            f"onnx.{node.op_type}",
            [{"value": numbers[name]} for name in node.input if name],
            {"node": node.SerializeToString(), "opset": opset},
            sum(map(bool, node.output)),
        )
        for node in nodes
    )
    arrays = [values[name] for name in taken]
    dtypes = [name_of(each.dtype) for each in (*arrays, *results)]
    kept = [place for place, result in enumerate(results) if result.size]
    return Recorded(
        op,
        printable_everywhere(module),
        min((name for name in dtypes if name in FORMATS), key=lambda n: FORMATS[n].bits, default=dtypes[0]),
        tuple(each.shape for each in arrays),
        steps,
        tuple(map(Packed.of, arrays)),
        outputs=tuple(numbers[outputs[place]] for place in kept),
        results=tuple(Packed.of(results[place]) for place in kept),
    )
