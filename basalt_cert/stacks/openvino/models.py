"""Runs one OpenVINO operation as a model of its own. No other module imports OpenVINO."""

import sys
from functools import cache, lru_cache
from typing import Any

# The import itself reports to Intel. Without this package, OpenVINO takes a stand-in that sends nothing.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]

import ml_dtypes  # noqa: E402
import numpy as np  # noqa: E402
import openvino as ov  # noqa: E402

VERSION = ov.__version__.partition("-")[0]
TYPES = {
    "float32": "f32",
    "float16": "f16",
    "bfloat16": "bf16",
    "float8_e4m3fn": "f8e4m3",
    "float8_e5m2": "f8e5m2",
    "float64": "f64",
    **{f"{kind}{bits}": f"{kind[0]}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    "bool": "boolean",
}
DEVICE = "cpu"  # or such as "gpu:0"; a reproducer sets its own
target = {"device": DEVICE, "mode": ""}  # of the call under way


def in_mode(op: Any, mode: str, device: str = "") -> Any:
    def call(*args: Any) -> Any:
        target.update(device=device or DEVICE, mode=mode)
        return op(*args)

    return call


@cache
def core() -> Any:
    return ov.Core()


def plugin_name(device: str) -> str:
    """As OpenVINO spells it: CPU, GPU, GPU.1."""
    return device.upper().removesuffix(":0").replace(":", ".")


@lru_cache(128)
def request_for(device: str, mode: str, operation: str, inputs: Any, attributes: Any) -> Any:
    """`inputs` are pairs of dtype and shape. A size of -1 is left open, so one model serves all shapes."""
    given = [ov.opset15.parameter(list(shape), getattr(ov.Type, TYPES[dtype])) for dtype, shape in inputs]
    options = {name: list(value) if isinstance(value, tuple) else value for name, value in attributes}
    if operation == "swish":  # Its default is a float32, which it refuses beside any other type.
        options["beta"] = ov.op.Constant(given[0].get_element_type(), ov.Shape([]), [1.0])
    node = getattr(ov.opset15, operation)(*given, **options)
    results = node.outputs()[: 2 if operation == "topk" else 1]  # MaxPool's indices are seldom asked for.
    hints = {"EXECUTION_MODE_HINT": "ACCURACY"} if mode == "accuracy" else {}
    return core().compile_model(ov.Model(results, given), plugin_name(device), hints).create_infer_request()


def to_tensor(x: Any) -> Any:
    """As bits, since OpenVINO does not know the dtypes of `ml_dtypes`."""
    return ov.Tensor(x.view(f"u{x.itemsize}"), ov.Shape(x.shape), getattr(ov.Type, TYPES[x.dtype.name]))


def to_numpy(tensor: Any) -> Any:
    """A copy, since the request writes its next result to the same memory."""
    dtype = next(name for name, short in TYPES.items() if getattr(ov.Type, short) == tensor.element_type)
    return tensor.data.copy().view(getattr(ml_dtypes, dtype, dtype)).reshape(tuple(tensor.shape))


def run_model(device: str, mode: str, model: Any, inputs: Any) -> Any:
    """Of an ONNX model. OpenVINO drops an input that nothing needs."""
    hints = {"EXECUTION_MODE_HINT": "ACCURACY"} if mode == "accuracy" else {}
    compiled = core().compile_model(
        core().read_model(model.SerializeToString(), b""), plugin_name(device), hints
    )
    request = compiled.create_infer_request()
    given = [next(x for name, x in inputs.items() if name in port.get_names()) for port in compiled.inputs]
    request.infer([to_tensor(np.array(x, order="C")) for x in given], share_outputs=True)
    return list(map(to_numpy, request.output_tensors))


def run(operation: str, *inputs: Any, fixed: Any = (), **attributes: Any) -> Any:
    """`fixed` has, for each of the first inputs, the axes whose sizes the model must know."""
    dense = [np.asarray(x, order="C") for x in inputs]
    is_static = target["device"].startswith("npu")  # It takes no open sizes.
    kinds = tuple(
        (x.dtype.name, tuple(size if is_static or axis in known else -1 for axis, size in enumerate(x.shape)))
        for x, known in zip(dense, [*fixed, *[()] * len(dense)], strict=False)
    )
    request = request_for(*target.values(), operation, kinds, tuple(attributes.items()))
    request.infer([to_tensor(x) for x in dense], share_outputs=True)
    ys = tuple(map(to_numpy, request.output_tensors))
    return ys if len(ys) > 1 else ys[0]
