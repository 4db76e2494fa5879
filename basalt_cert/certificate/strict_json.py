"""JSON without what Python's reader lets by: repeated keys, NaN, numbers that overflow, endless nesting."""

import json
import math
from typing import Any

from basalt_cert.errors import InputError

MAX_DEPTH = 32


def parse(text: str) -> Any:
    try:
        document = json.loads(text, object_pairs_hook=_unique, parse_float=_finite, parse_constant=_finite)
        _require_shallow(document)
    except ValueError as error:
        raise InputError(f"not a kcert certificate in JSON or HTML: {error}") from error
    except RecursionError as error:
        raise InputError(f"nested deeper than the limit of {MAX_DEPTH}") from error
    return document


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(members := dict(pairs)) < len(pairs):
        raise ValueError("a key appears twice in one object")
    return members


def _finite(literal: str) -> float:
    if not math.isfinite(number := float(literal)):
        raise ValueError(f"{literal} is not a finite number")
    return number


def _require_shallow(document: Any) -> None:
    nesting = (dict, list)
    level = [document] if type(document) in nesting else []
    for _ in range(MAX_DEPTH):
        groups = (value.values() if type(value) is dict else value for value in level)
        level = [child for group in groups for child in group if type(child) in nesting]
    if level:
        raise RecursionError
