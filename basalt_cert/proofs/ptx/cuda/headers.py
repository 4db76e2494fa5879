"""The headers that are not the user's: CUDA's own, and the host's, which NVRTC cannot read."""

import os
import re
import sys
from functools import cache
from pathlib import Path

from basalt_cert.devices.nvrtc import nvrtc_version

_STANDARD = re.compile(
    r"""c?(assert|complex|ctype|errno|fenv|float|inttypes|limits|locale|math|setjmp|signal|stdarg|stdbool
        |stddef|stdint|stdio|stdlib|string|time|wchar|wctype)(\.h)?
    |algorithm|any|array|atomic|barrier|bit|bitset|charconv|chrono|concepts|condition_variable|deque
    |exception|execution|filesystem|format|forward_list|fstream|functional|future|initializer_list|iomanip
    |ios|iosfwd|iostream|istream|iterator|list|map|memory|mutex|new|numbers|numeric|optional|ostream|queue
    |random|ranges|ratio|regex|set|shared_mutex|span|sstream|stack|stdexcept|streambuf|string_view
    |system_error|thread|tuple|type_traits|typeinfo|unordered_map|unordered_set|utility|valarray|variant|vector
    |(dirent|dlfcn|fcntl|getopt|glob|libgen|malloc|memory|mpi|netdb|omp|pthread|sched|strings|unistd)\.h
    |[wW]indows\.h|Python\.h|(sys|bits|arpa|netinet|E?GL|GLES\d|pybind11|nanobind|gtest|opencv2|nvtx3)/.*
    |(cuda_profiler_api|cudaProfiler|cuda_gl_interop|nvToolsExt\w*|nvml|nvrtc)\.h""",
    re.VERBOSE,
)
# Libraries that only the host calls. Kernels rely on them to bring in CUDA's 16-bit floats.
_LIBRARIES = re.compile(
    r"(cublas|cudnn|cufft|cusolver|cusparse|nccl|npp)\w*\.h|curand\.h",
)
TORCH_HEADER = "kcert_torch.h"
# These serve device code too, but take seconds to compile. By the words that show them to be needed:
_ON_DEMAND = {
    "cooperative_groups": "cooperative_groups",
    "cub/": r"cub|CUB_\w+|cuda",
    "cuda/": r"cuda|CU_\w+|CUtensorMap\w*",
    "curand": r"curand\w*",
    "thrust/": "thrust",
}
_FLOAT_TYPES = ("cuda_fp16.h", "cuda_bf16.h")
# NVRTC refuses cub.cuh, which holds the host's algorithms too.
_CUB_ON_DEVICE = tuple(
    f"cub/{level}/{level}_{name}.cuh"
    for level, names in (
        ("warp", "reduce scan load store exchange merge_sort"),
        (
            "block",
            "reduce scan load store exchange radix_sort discontinuity merge_sort histogram",
        ),
    )
    for name in names.split()
)
# The headers of CUDA's copy of the standard library, by the words that call for them.
_IN_STD = {
    "type_traits": r"is_\w+|(bool|integral)_constant|(true|false)_type|(enable_if|conditional|decay|void_t"
    r"|common_type|remove_\w+|add_\w+|make_(un)?signed|underlying_type|aligned_storage|alignment_of|extent"
    r"|invoke_result|conjunction|disjunction|negation|type_identity)(_[tv])?",
    "functional": "plus|minus|multiplies|less|greater|equal_to",
    "optional": "optional|nullopt",
    "limits": "numeric_limits",
    "array": "array",
    "tuple": "tuple|make_tuple|tie",
    "utility": r"(make_)?(pair|(index|integer)_sequence)|swap|declval|forward|move",
    "bit": "bit_cast|popcount",
}
# Without `std::` before them, these are CUDA's own.
_ALSO_GLOBAL = {
    "cmath": r"(f?abs|exp|exp2|expm1|log|log2|log10|log1p|sqrt|pow|sin|cos|tan|tanh|erf|fma|fmax|fmin"
    r"|floor|ceil|round|rint|trunc|copysign|isnan|isinf|isfinite|hypot|fmod|a(sin|cos|tan|tan2))f?",
    "cstdint": r"u?int(8|16|32|64|ptr)_t",
    "cstddef": "size_t|ptrdiff_t|byte|nullptr_t",
}
# CUDA 12's copy lacks these, so they are the global ones.
_ONLY_GLOBAL = re.compile(
    r"(cbrt|a?(sin|cos)h|atanh|erfc|[lt]gamma|ll?round|ll?rint|nearbyint|remainder|ldexp|frexp|modf|scalbn"
    r"|ilogb|nextafter)f?|signbit"
)
# CUDA's copy has <algorithm> only in its newest releases.
_ALGORITHMS = {
    "min": "template <class T> constexpr const T &min(const T &a, const T &b) { return b < a ? b : a; }",
    "max": "template <class T> constexpr const T &max(const T &a, const T &b) { return a < b ? b : a; }",
    "clamp": "template <class T> constexpr const T &clamp(const T &v, const T &low, const T &high) "
    "{ return v < low ? low : high < v ? high : v; }",
}
INCLUDED_BY_CUDA = ("stdlib.h", "stdint.h")  # cuda.h wants them, and the prelude has what it uses.


def is_torch_header(header: str) -> bool:
    return header.startswith(("torch/", "ATen/", "c10/", "THC/"))


def stand_ins(header: str, words: set[str]) -> tuple[str, ...] | None:
    """What to include for a header of the host's, in device code that has these words. None for any other."""
    if is_torch_header(header):
        return (*_FLOAT_TYPES, TORCH_HEADER)
    if _LIBRARIES.fullmatch(header):
        return _FLOAT_TYPES
    if _STANDARD.fullmatch(header):
        return ()
    library = next((name for name in _ON_DEMAND if header.startswith(name)), None)
    if library and not any(map(re.compile(_ON_DEMAND[library]).fullmatch, words)):
        return _FLOAT_TYPES
    return (*_CUB_ON_DEVICE, "kcert_cub.h") if header == "cub/cub.cuh" else None


def torch_types(words: set[str], own: set[str]) -> str:
    """The parts of `torch.h` that these words call for. A file's `own` global functions win."""
    always, *parts = Path(__file__).with_name("torch.h").read_text("utf-8").split("\n// for: ")
    wanted = ["#pragma once", always]
    for part in parts:
        triggers, _, code = part.partition("\n")
        names = words.intersection(triggers.split())
        wanted += [code] if (names if "namespace" in code else names - own) else []
    return "\n".join(wanted)


def standard_library(near_std: set[str], unqualified: set[str]) -> str:
    """Code that fills `std` with just what is wanted from it, since each header takes long to compile.

    Given the words of code that mentions `std`, and those of code under `using namespace std`.
    """
    wanted = [(header, pattern, near_std | unqualified) for header, pattern in _IN_STD.items()]
    wanted += [(header, pattern, near_std) for header, pattern in _ALSO_GLOBAL.items()]
    headers = [header for header, pattern, words in wanted if any(map(re.compile(pattern).fullmatch, words))]
    includes = "".join(f"#include <cuda/std/{header}>\n" for header in headers)
    own = " ".join(code for name, code in _ALGORITHMS.items() if name in near_std)
    own += "".join(f" using ::{name};" for name in sorted(filter(_ONLY_GLOBAL.fullmatch, near_std)))
    return f"{includes}namespace std {{ {'using namespace ::cuda::std;' * bool(headers)} {own} }}\n"


@cache
def cuda_folders() -> list[Path]:
    """Those of the wheels that go with the compiler, then a toolkit's, then those of any other wheels."""
    major = nvrtc_version().partition(".")[0]
    wheels = [root for entry in sys.path for root in sorted(Path(entry or ".").glob("nvidia/cu*"))]
    # CUDA 12 has a folder for each wheel, and later releases have one for all.
    matching = [root for root in wheels if root.match("cuda_*" if major == "12" else f"cu{major}")]
    toolkits = [os.environ.get("CUDA_PATH"), os.environ.get("CUDA_HOME"), "/usr/local/cuda"]
    roots = dict.fromkeys([*matching, *(Path(root) for root in toolkits if root), *wheels])
    folders = [root / sub for root in roots for sub in ("include", "include/cccl")]
    return [folder.absolute() for folder in folders if folder.is_dir()]


def is_foreign(header: str) -> bool:
    return stand_ins(header, set()) is not None or any(
        map(os.path.isfile, (f / header for f in cuda_folders()))
    )
