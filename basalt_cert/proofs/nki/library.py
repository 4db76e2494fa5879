"""Every name that a kernel can reach: Python's built-ins, `math`, a little NumPy, and NKI in both styles."""

import inspect
import math
from collections.abc import Callable, Iterable
from functools import cache, partial, reduce
from typing import Any

from basalt_cert.devices.profiles import TileLimits
from basalt_cert.numerics.formats import FORMATS
from basalt_cert.proofs.nki import indices, isa, language, scalars, tiles
from basalt_cert.proofs.nki.launch import jit
from basalt_cert.proofs.nki.machine import DType, Memory, Tensor, current
from basalt_cert.proofs.nki.operators import binary, steps_of, truth
from basalt_cert.proofs.nki.scalars import Real, is_number
from basalt_cert.proofs.nki.stops import Unmodelled
from basalt_cert.proofs.nki.terms import Cond, Poly, every, greatest, least, some
from basalt_cert.proofs.nki.tiles import DTYPES, Buffer
from basalt_cert.proofs.nki.values import Items, Module, Steps, Subscriptable, counting

_UNARY = """abs arctan ceil copy cos erf erf_dx exp floor gelu gelu_apprx_sigmoid gelu_apprx_tanh gelu_dx
    invert log logical_not mish negative reciprocal relu rsqrt sigmoid sign silu silu_dx sin softplus sqrt
    square tan tanh trunc"""
_BINARY = """add bitwise_and bitwise_or bitwise_xor divide equal fmod greater greater_equal left_shift less
    less_equal logical_and logical_or logical_xor maximum minimum mod multiply not_equal power right_shift
    subtract"""
_REDUCTIONS = "all max mean min prod sum var"
_INSTRUCTIONS = """activation activation_reduce bn_aggr bn_stats dma_transpose nc_matmul nc_transpose
    reciprocal scalar_tensor_tensor tensor_copy tensor_partition_reduce tensor_reduce tensor_scalar
    tensor_scalar_reduce tensor_tensor tensor_tensor_scan"""
_ENGINES = "tensor vector scalar gpsimd dma sync unknown"
# These change values or scheduling, and nothing that we check.
_NEUTRAL_KEYWORDS = """name engine dge_mode reverse0 reverse1 reverse_pred compute_dtype precise_schedule
    lazy_initialization priority"""


def _api(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` under its public name, refusing the arguments that it does not model."""
    parameters = inspect.signature(function).parameters
    ignored = set(_NEUTRAL_KEYWORDS.split()) - set(parameters)

    def call(*args: Any, **named: Any) -> Any:
        named = {key: value for key, value in named.items() if key not in ignored}
        try:
            return function(*args, **named)
        except TypeError as error:
            problem = str(error).rpartition("() ")[2]
            raise Unmodelled(f"this call of `{name}` is not modelled ({problem})") from error

    call.__name__ = name.rpartition(".")[2]
    return call


def _module(name: str, functions: dict[str, Callable[..., Any]], **constants: Any) -> Module:
    return Module(name, {key: _api(f"{name}.{key}", f) for key, f in functions.items()} | constants)


def _choices(name: str, words: str) -> Module:
    return Module(name, {word: word for word in words.split()})


def _extreme(pick: Callable[[Any, Any], Any], *args: Any) -> Any:
    values = list(args[0]) if len(args) == 1 else args
    if not all(map(is_number, values)):
        raise Unmodelled("Python's `min` and `max` are modelled only for numbers")
    result = reduce(pick, values)
    return scalars.on_device(result) if any(map(scalars.is_on_device, values)) else result


def _length(value: Any) -> Any:
    return value.shape[0] if isinstance(value, Tensor) else steps_of(value).count


def _enumerate(values: Any, start: Any = 0) -> Steps:
    steps = steps_of(values)
    return Steps(steps.count, lambda i: (start + i, steps.at(i)))


def _reversed(values: Any) -> Steps:
    steps = steps_of(values)
    return Steps(steps.count, lambda i: steps.at(steps.count - 1 - i))


def _zip(*columns: Any) -> Steps:
    steps = [steps_of(column) for column in columns]
    return Steps(reduce(least, (s.count for s in steps)), lambda i: tuple(s.at(i) for s in steps))


def _isinstance(value: Any, kinds: Any) -> bool:
    known: dict[Any, Any] = {
        scalars.truncate: int | Poly | Cond,
        scalars.to_float: float | Real,
        truth: bool | Cond,
    }
    wanted: tuple[Any, ...] = kinds if isinstance(kinds, tuple) else (kinds,)
    return isinstance(value, tuple(known.get(kind, kind) for kind in wanted))


def _product(values: Iterable[Any]) -> Any:
    return reduce(partial(binary, "*"), values, 1)


def _ignore(*_args: Any, **_named: Any) -> None:
    """For what only prints."""


BUILTINS: dict[str, Any] = {
    "abs": lambda x: (
        tiles.elementwise([x]) if isinstance(x, Tensor) else _extreme(greatest, x, binary("-", 0, x))
    ),
    "all": lambda values: every(*map(truth, values)),
    "any": lambda values: some(*map(truth, values)),
    "bool": truth,
    "dict": dict,
    "divmod": lambda a, b: (binary("//", a, b), binary("%", a, b)),
    "enumerate": _enumerate,
    "float": scalars.to_float,
    "int": scalars.truncate,
    "isinstance": _isinstance,
    "len": _length,
    "list": Items,
    "max": partial(_extreme, greatest),
    "min": partial(_extreme, least),
    "pow": partial(binary, "**"),
    "print": _ignore,
    "range": counting,
    "reversed": _reversed,
    "round": lambda x: x if isinstance(x, Poly) else round(float(x)),
    "slice": slice,
    "sum": lambda values, start=0: reduce(partial(binary, "+"), values, start),
    "tuple": tuple,
    "zip": _zip,
}

_MATH: dict[str, Callable[..., Any]] = {
    "ceil": scalars.ceil,
    "floor": scalars.floor,
    "sqrt": scalars.sqrt,
    "prod": _product,
    "log": lambda *args: math.log(*args),  # the original has no signature to inspect
    **{name: getattr(math, name) for name in ("exp", "log2", "gcd", "lcm", "pow")},
}


def _limits_of(dtype: DType) -> Module:
    largest = FORMATS[dtype.name].largest
    return Module("finfo", {"max": largest, "min": -largest})


def _operator_only(name: str, *_args: Any, **_named: Any) -> None:
    raise Unmodelled(f"`numpy.{name}` is modelled only as the `op` of an instruction")


def _numpy() -> Module:
    names = f"{_UNARY} {_BINARY} {_REDUCTIONS} amax amin".split()
    functions: dict[str, Callable[..., Any]] = {name: partial(_operator_only, name) for name in names}
    functions |= {name: _MATH[name] for name in ("ceil", "floor", "sqrt", "prod")}
    functions |= {
        "minimum": BUILTINS["min"],
        "maximum": BUILTINS["max"],
        "dtype": tiles.as_dtype,
        "finfo": _limits_of,
        "zeros": language.constant,
        "ones": language.constant,
        "identity": lambda n, dtype="float32": language.constant((n, n), dtype),
    }
    return _module("numpy", functions, inf=math.inf, pi=math.pi, newaxis=None, bool_=DTYPES["bool"], **DTYPES)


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
        "psum_num_banks": limits.psum_banks,
    }
    return Module("nki.language.tile_size", sizes)


def _language(limits: TileLimits) -> Module:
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
        "spmd_dim": lambda *counts: _product(counts),
        "device_print": _ignore,
    }
    return _module(
        "nki.language",
        functions,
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


def _isa(limits: TileLimits, returns_tiles: bool) -> Module:
    functions: dict[str, Callable[..., Any]] = {name: getattr(isa, name) for name in _INSTRUCTIONS.split()}
    if returns_tiles:
        functions = {name: partial(function, None) for name, function in functions.items()}
    for name in ("memset", "iota", "affine_select"):
        functions[name] = getattr(isa, f"{name}_new_tile" if returns_tiles else name)
    functions |= {
        "dma_copy": isa.dma_copy,
        "tensor_copy_predicated": isa.tensor_copy_predicated,
        "get_nc_version": lambda: limits.generation,
    }
    choices = {
        "engine": _choices("nki.isa.engine", _ENGINES),
        "dge_mode": _choices("nki.isa.dge_mode", "none swdge hwdge unknown"),
        "oob_mode": _choices("nki.isa.oob_mode", "error skip"),
        "reduce_cmd": _choices("nki.isa.reduce_cmd", "idle reset reduce reset_reduce"),
        "nc_version": Module("nki.isa.nc_version", {f"gen{n}": n for n in (2, 3, 4)}),
    }
    engines = {f"{engine}_engine": engine for engine in _ENGINES.split()}
    return _module("nki.isa", functions, constants=Module("nki.isa.constants", choices), **choices, **engines)


def _allocators(memory: Memory) -> Module:
    def at_address(*_args: Any, **_named: Any) -> Buffer:
        current().remarks.add("Addresses that the kernel chooses for its tiles are not checked for overlap.")
        return Buffer(memory, is_placed=True)

    members = {"alloc": at_address, "mod_alloc": at_address, "auto_alloc": lambda: Buffer(memory)}
    return Module(f"nki.compiler.{memory.lower()}", members)


def _nki(limits: TileLimits, returns_tiles: bool) -> Module:
    options = ("skip_middle_end_transformations", "enable_stack_allocator", "force_auto_alloc")
    compiler = {"sbuf": _allocators("SBUF"), "psum": _allocators("PSUM"), **dict.fromkeys(options, jit)}
    return Module(
        "nki",
        {
            "language": _language(limits),
            "isa": _isa(limits, returns_tiles),
            "compiler": Module("nki.compiler", compiler),
            **dict.fromkeys(("jit", "baremetal", "benchmark", "profile", "trace"), jit),
        },
    )


@cache
def modules(limits: TileLimits) -> dict[str, Module]:
    return {
        "math": _module("math", _MATH, inf=math.inf, pi=math.pi, e=math.e),
        "numpy": _numpy(),
        "nki": _nki(limits, returns_tiles=False),
        "neuronxcc": Module("neuronxcc", {"nki": _nki(limits, returns_tiles=True)}),
        "torch_neuronx": Module("torch_neuronx", {"nki_jit": jit}),
    }
