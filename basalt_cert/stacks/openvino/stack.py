"""OpenVINO's own operations, on one of its devices."""

from functools import partial

from basalt_cert.devices.model import Device
from basalt_cert.numerics.declarations import Declaration
from basalt_cert.numerics.formats import DTYPES, OCP_FP8_DTYPES
from basalt_cert.ops.axes import Allowed
from basalt_cert.ops.domain import Domain
from basalt_cert.stacks.model import Forms, Kernel, Stack, StackSpec, ops_in
from basalt_cert.stacks.numpy.stack import FedMemory
from basalt_cert.stacks.openvino import calls, models

VERSION = models.VERSION
_DOMAINS = {"sdpa": Domain({"G": Allowed(same_as="H")})}  # The operation has no groups of heads.
_PRECISIONS = ("input_precision", "result_precision")


def onnx_runner(spec: StackSpec, device: Device) -> Kernel:
    return partial(models.run_model, device.framework_name("openvino"), spec.mode)


def load(spec: StackSpec, device: Device, forms: Forms) -> Stack:
    where = device.framework_name("openvino")
    ops = {name: models.in_mode(op, spec.mode, where) for name, op in ops_in(calls, forms).items()}
    memory, plugin = FedMemory(where), models.plugin_name(where)
    memory.compiles_each_shape = plugin.startswith("NPU")
    versions = {"openvino": models.VERSION, "plug-in": plugin}
    declared = () if spec.mode == "accuracy" else _narrowed(plugin)
    return Stack(memory, ops, DTYPES + OCP_FP8_DTYPES, versions, declared, domains=_DOMAINS)


def _narrowed(plugin: str) -> tuple[Declaration, ...]:
    """The precision that the device itself says it computes in, whatever the model's."""
    precision = models.core().get_property(plugin, "INFERENCE_PRECISION_HINT").get_type_name()
    source = f"OpenVINO docs, Precision Control; {plugin} gives {precision} as its INFERENCE_PRECISION_HINT"
    narrow = [name for name in ("float16", "bfloat16") if models.TYPES[name] == precision]
    return tuple(Declaration(key, name, source) for name in narrow for key in _PRECISIONS)
