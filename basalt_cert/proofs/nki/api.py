"""The names of NKI in both of its styles, and the little of NumPy that kernels use beside them."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from basalt_cert.devices.profiles import TileLimits
from basalt_cert.numerics.formats import FORMATS
from basalt_cert.proofs.nki import indices, language, scalars, tiles
from basalt_cert.proofs.nki.allocators import allocators
from basalt_cert.proofs.nki.engines import Engine
from basalt_cert.proofs.nki.isa import across, arithmetic, dma, selection
from basalt_cert.proofs.nki.isa.accumulators import ReduceCommand
from basalt_cert.proofs.nki.launch import jit
from basalt_cert.proofs.nki.library import BUILTINS, MATH, ignore, standard_modules
from basalt_cert.proofs.nki.machine import DType, Tensor, current
from basalt_cert.proofs.nki.objects import NkiObject
from basalt_cert.proofs.nki.stops import Unmodelled
from basalt_cert.proofs.nki.tiles import DTYPES
from basalt_cert.proofs.nki.values import IN_ORDER, Assumed, Module, Steps, Subscriptable, counting

_UNARY = """abs arctan ceil copy cos erf erf_dx exp floor gelu gelu_apprx_sigmoid gelu_apprx_sigmoid_dx
    gelu_apprx_tanh gelu_dx invert log logical_not mish negative reciprocal relu rsqrt sigmoid
    sign silu silu_dx sin softplus sqrt square tan tanh trunc"""
_BINARY = """abs_max abs_min add bitwise_and bitwise_or bitwise_xor divide equal fmod greater greater_equal
    left_shift less less_equal logical_and logical_or logical_xor maximum minimum mod multiply
    not_equal power right_shift subtract"""
_REDUCTIONS = "all max mean min prod sum var"
# The instructions that return a tile in the older style, where the newer one has `dst`.
_RETURNING = {
    across: "nc_matmul nc_transpose tensor_partition_reduce",
    arithmetic: """activation activation_reduce bn_aggr bn_stats dropout reciprocal scalar_tensor_tensor
        tensor_reduce tensor_scalar tensor_scalar_reduce tensor_tensor tensor_tensor_scan""",
    dma: "dma_transpose",
    selection: "max8 nc_find_index8 tensor_copy",
}
_IN_BOTH_STYLES = {across: "nc_stream_shuffle", dma: "dma_copy", selection: "tensor_copy_predicated"}
_NEWER_ONLY = {
    dma: "core_barrier dma_compute sendrecv",
    selection: """affine_select iota local_gather memset nc_match_replace8 nc_n_gather nonzero_with_count
        range_select rng select_reduce""",
}
_LABELS = ("name", "precise_schedule", "lazy_initialization")  # for the profiler and the scheduler


def _public(name: str, function: Callable[..., Any], is_older: bool | None) -> Callable[..., Any]:
    """`function` under its public name, refusing the arguments that it does not model."""

    def call(*args: Any, **named: Any) -> Any:
        if is_older is not None:
            current().is_older_style = is_older
        try:
            return function(*args, **{key: value for key, value in named.items() if key not in _LABELS})
        except TypeError as error:
            problem = str(error).rpartition("() ")[2]
            raise Unmodelled(f"this call of `{name}` is not modelled ({problem})") from error

    call.__name__ = name.rpartition(".")[2]
    if function is language.ndarray:  # Kernels also use it as the type of tensors.
        vars(call)["makes"] = Tensor
    return call


def _module(
    name: str, functions: dict[str, Callable[..., Any]], is_older: bool | None, /, **constants: Any
) -> Module:
    return Module(
        name, {key: _public(f"{name}.{key}", f, is_older) for key, f in functions.items()} | constants
    )


def _limits_of(dtype: DType) -> Module:
    largest = FORMATS[dtype.name].largest
    return Module("finfo", {"max": largest, "min": -largest})


def _operator_only(name: str, *_args: Any, **_named: Any) -> None:
    raise Unmodelled(f"`numpy.{name}` is modelled only as the `op` of an instruction")


def _numpy() -> Module:
    names = f"{_UNARY} {_BINARY} {_REDUCTIONS} amax amin".split()
    functions: dict[str, Callable[..., Any]] = {name: partial(_operator_only, name) for name in names}
    functions |= {name: MATH[name] for name in ("ceil", "floor", "sqrt", "prod")}
    functions |= {
        "minimum": BUILTINS["min"],
        "maximum": BUILTINS["max"],
        "dtype": tiles.as_dtype,
        "finfo": _limits_of,
        "zeros": language.constant,
        "ones": language.constant,
        "identity": lambda n, dtype="float32": language.constant((n, n), dtype),
    }
    return _module(
        "numpy", functions, None, inf=math.inf, pi=math.pi, newaxis=None, bool_=DTYPES["bool"], **DTYPES
    )


def _device_range(*args: Any) -> Steps:
    steps = counting(*args)
    return Steps(steps.count, lambda i: scalars.as_index(steps.at(i)))


def _tile_size(limits: TileLimits) -> Module:
    bank = limits.psum_bytes // limits.psum_banks // tiles.FLOAT32.itemsize
    sizes = {
        "pmax": limits.partitions,
        "gemm_stationary_fmax": limits.stationary_free,
        "gemm_moving_fmax": limits.moving_free,
        "bn_stats_fmax": limits.bn_stats_free,
        "psum_fmax": bank,
        "psum_bank_fmax": bank,
        "psum_bank_fmax_bytes": bank * tiles.FLOAT32.itemsize,
        "sbuf_size_bytes": limits.sbuf_bytes * limits.partitions,
        "psum_num_banks": limits.psum_banks,
    }
    usable = {"total_available_sbuf_size": 1, "sbuf_fmax_bytes": 1, "sbuf_fmax": tiles.FLOAT32.itemsize}
    remark = (
        "The usable size of SBUF is taken to be all of it, since AWS does not document what it keeps back."
    )
    assumed = {name: Assumed(limits.sbuf_bytes // unit, remark) for name, unit in usable.items()}
    return Module("nki.language.tile_size", sizes | assumed)


def _language(limits: TileLimits, is_older: bool) -> Module:
    own = """broadcast_to ds expand_dims full load load_transpose2d loop_reduce matmul ndarray num_programs
        program_id program_ndim rand rms_norm shared_constant shared_identity_matrix softmax store transpose
        zeros"""
    functions: dict[str, Callable[..., Any]] = {
        **{name: getattr(language, name) for name in own.split()},
        **{name: language.pointwise(name, ["x"]) for name in _UNARY.split()},
        **{name: language.pointwise(name, ["x", "y"]) for name in _BINARY.split()},
        **dict.fromkeys(_REDUCTIONS.split(), language.reduce),
        "where": language.pointwise("where", ["condition", "x", "y"]),
        "dropout": language.pointwise("dropout", ["x", "rate"]),
        "ones": language.zeros,
        "zeros_like": language.shaped_like(language.zeros),
        "empty_like": language.shaped_like(language.ndarray),
        "affine_range": _device_range,
        "sequential_range": _device_range,
        "static_range": counting,
        "arange": indices.arange,
        "par_dim": tiles.PartitionAxis,
        "nc": lambda count: count,
        "spmd_dim": lambda *counts: MATH["prod"](counts),
        "device_print": ignore,
        "no_reorder": lambda: IN_ORDER,
        "is_hbm": lambda buffer: buffer.memory == "HBM",
        "is_sbuf": lambda buffer: buffer.memory == "SBUF",
        "is_psum": lambda buffer: buffer.memory == "PSUM",
        "is_on_chip": lambda buffer: buffer.memory != "HBM",
    }
    return _module(
        "nki.language",
        functions,
        is_older,
        NKIObject=NkiObject,
        mgrid=Subscriptable(indices.mgrid),
        tile_size=_tile_size(limits),
        sbuf=tiles.SBUF,
        psum=tiles.PSUM,
        hbm=language.HBM,
        private_hbm=language.HBM,
        shared_hbm=language.SHARED_HBM,
        fp32=_limits_of(tiles.FLOAT32),
        bool_=DTYPES["bool"],
        **DTYPES,
    )


def _functions(table: dict[Any, str]) -> dict[str, Callable[..., Any]]:
    return {name: getattr(module, name) for module, names in table.items() for name in names.split()}


def _isa(limits: TileLimits, is_older: bool) -> Module:
    functions = _functions(_RETURNING)
    if is_older:
        functions = {name: partial(function, None) for name, function in functions.items()}
        functions |= {
            name: getattr(selection, f"{name}_new_tile") for name in ("memset", "iota", "affine_select")
        }
    else:
        functions |= _functions(_NEWER_ONLY)
    functions |= _functions(_IN_BOTH_STYLES) | {"get_nc_version": lambda: limits.generation}
    enums = {
        "engine": Engine,
        "dge_mode": dma.DgeMode,
        "dma_engine": dma.DmaEngine,
        "matmul_perf_mode": across.PerfMode,
        "oob_mode": dma.OobMode,
        "reduce_cmd": ReduceCommand,
    }
    choices = {name: Module(f"nki.isa.{name}", dict(enum.__members__)) for name, enum in enums.items()}
    choices["nc_version"] = Module("nki.isa.nc_version", {f"gen{n}": n for n in (2, 3, 4)})
    engines = {f"{engine.name}_engine": engine for engine in Engine if engine is not Engine.dma}
    constants = Module("nki.isa.constants", choices)
    return _module("nki.isa", functions, is_older, constants=constants, **choices, **engines)


def _nki(limits: TileLimits, is_older: bool) -> Module:
    options = ("skip_middle_end_transformations", "enable_stack_allocator", "force_auto_alloc")
    compiler = {"sbuf": allocators("SBUF"), "psum": allocators("PSUM"), **dict.fromkeys(options, jit)}
    return Module(
        "nki",
        {
            "language": _language(limits, is_older),
            "isa": _isa(limits, is_older),
            "compiler": Module("nki.compiler", compiler),
            **dict.fromkeys(("jit", "baremetal", "benchmark", "profile", "trace"), jit),
        },
    )


@cache
def modules(limits: TileLimits) -> dict[str, Module]:
    return {
        **standard_modules(),
        "numpy": _numpy(),
        "nki": _nki(limits, is_older=False),
        "neuronxcc": Module("neuronxcc", {"nki": _nki(limits, is_older=True)}),
        "torch_neuronx": Module("torch_neuronx", {"nki_jit": jit}),
    }
