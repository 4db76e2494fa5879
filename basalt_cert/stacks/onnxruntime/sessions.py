"""Runs one ONNX operator as a model of its own. No other module imports ONNX Runtime."""

import ctypes
import os
from functools import lru_cache
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # It is read once, at the import.

import numpy as np
import onnxruntime as ort
from onnx import helper

VERSION = ort.__version__
OPSET, IR_VERSION = 24, 11
NO_KERNEL = ("NOT_IMPLEMENTED", "Type Error", "data type is not supported", "fallback to CPU EP")
DEVICE = "cpu"  # or a provider and its device's number, as "cuda:0"; a reproducer sets its own
target = {"device": DEVICE, "mode": ""}  # of the call under way


def in_mode(op: Any, mode: str, device: str = "") -> Any:
    def call(*args: Any) -> Any:
        target.update(device=device or DEVICE, mode=mode)
        return op(*args)

    return call


def providers() -> dict[str, str]:
    """By short name. Azure's is left out, since it calls a remote service and computes nothing here."""
    names = [name for name in ort.get_available_providers() if name != "AzureExecutionProvider"]
    return {name.removesuffix("ExecutionProvider").lower(): name for name in names}


def hardware() -> Any:
    return ort.get_ep_devices()


def type_code(dtype: Any) -> int:
    return int(helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


def model_of(operator: str, inputs: Any, results: int, attributes: Any) -> bytes:
    """`inputs` are pairs of type and rank. Every size is left open, so one session serves all shapes."""
    given = [
        helper.make_tensor_value_info(f"x{n}", code, [None] * rank) for n, (code, rank) in enumerate(inputs)
    ]
    returned = [helper.make_empty_tensor_value_info(f"y{n}") for n in range(results)]
    node = helper.make_node(operator, [x.name for x in given], [y.name for y in returned], **dict(attributes))
    graph = helper.make_graph([node], operator, given, returned)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=IR_VERSION)
    return bytes(model.SerializeToString())


@lru_cache(64)  # Each has threads of its own.
def session_of(device: str, mode: str, *node: Any) -> Any:
    return session_for(device, mode, model_of(*node))


def session_for(device: str, mode: str, model: bytes) -> Any:
    ort.disable_telemetry_events()  # Windows' own tracing does not read the variable.
    name, _, index = device.partition(":")
    provider, options = providers()[name], ort.SessionOptions()
    options.log_severity_level = 4  # Errors are raised as well.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # The judge needs the cores.
    if mode == "unoptimised":
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    if name != "cpu":  # Or the host would answer, in silence, for what the provider lacks.
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    chosen = [(provider, {"device_id": index} if int(index or 0) else {})]
    session = ort.InferenceSession(model, options, chosen, enable_fallback=False)
    if provider not in session.get_providers():
        raise RuntimeError(f"{provider} did not load")
    return session


def to_numpy(value: Any) -> Any:
    """`OrtValue.numpy` knows neither bfloat16 nor fp8."""
    array = np.empty(value.shape(), helper.tensor_dtype_to_np_dtype(value.element_type()))
    ctypes.memmove(array.ctypes.data, value.data_ptr(), array.nbytes)
    return array


def run_model(device: str, mode: str, model: Any, inputs: Any) -> Any:
    dense = {name: np.asarray(x, order="C") for name, x in inputs.items()}
    feed = {
        n: ort.OrtValue.ortvalue_from_numpy_with_onnx_type(x, type_code(x.dtype)) for n, x in dense.items()
    }
    return list(
        map(to_numpy, session_for(device, mode, model.SerializeToString()).run_with_ort_values(None, feed))
    )


def run(operator: str, *inputs: Any, results: int = 1, **attributes: Any) -> Any:
    dense = [np.asarray(x, order="C") for x in inputs]
    kinds = tuple((type_code(x.dtype), x.ndim) for x in dense)
    feed = {
        f"x{n}": ort.OrtValue.ortvalue_from_numpy_with_onnx_type(x, type_code(x.dtype))
        for n, x in enumerate(dense)
    }
    try:
        session = session_of(*target.values(), operator, kinds, results, tuple(attributes.items()))
        ys = tuple(map(to_numpy, session.run_with_ort_values(None, feed)))
    except Exception as error:
        if any(words in str(error) for words in NO_KERNEL):
            raise NotImplementedError(f"this provider has no {operator} for these types") from error
        raise
    return ys if results > 1 else ys[0]
