"""The calls of optimisers and of `GradScaler` as steps that have error rules. Arguments arrive by name."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch


def _for_each(name: str, **given: Any) -> list[Any]:
    """An op on lists, as the like op on each tensor."""
    count = max(len(arg) for arg in given.values() if isinstance(arg, list))
    results = []
    for place in range(count):
        own = {
            key: arg[place] if isinstance(arg, list) or key == "scalars" else arg
            for key, arg in given.items()
        }
        results.append(_for_one(name, own))
    return results


def _for_one(name: str, own: dict[str, Any]) -> Any:
    if name == "norm":
        return torch.linalg.vector_norm(own["self"], own.get("ord", 2), dtype=own.get("dtype"))
    options = {key: own.pop(key) for key in ("alpha", "value") if key in own}
    if name.startswith("addc") and "scalars" in own:
        options["value"] = own.pop("scalars")
    first, *others = own.values()
    return getattr(first, name)(*others, **options) if torch.is_tensor(first) else first ** others[0]


def _unscaled(self: list[Any], found_inf: Any, inv_scale: Any) -> list[Any]:
    for gradient in self:
        found_inf.masked_fill_(~gradient.isfinite().all(), 1)
    return [*(gradient.mul_(inv_scale.reshape(())) for gradient in self), found_inf]


def _next_scale(self: Any, growth_tracker: Any, found_inf: Any, **how: Any) -> list[Any]:
    successes, has_overflowed = growth_tracker + 1, found_inf != 0
    is_due, grown = successes == how["growth_interval"], self * how["scale_growth_factor"]
    kept = torch.where(is_due & (grown <= torch.finfo(torch.float32).max), grown, self)
    return [
        self.copy_(torch.where(has_overflowed, self * how["scale_backoff_factor"], kept)),
        growth_tracker.copy_(successes.masked_fill(has_overflowed | is_due, 0)),
    ]


_ON_LISTS = """add sub mul div addcmul addcdiv lerp pow neg abs sign sqrt rsqrt reciprocal exp log max norm
    clamp_min clamp_max"""
STEPS: dict[str, Callable[..., Any]] = {
    **{f"_foreach_{op}{end}": partial(_for_each, op + end) for op in _ON_LISTS.split() for end in ("", "_")},
    "_foreach_maximum_": partial(_for_each, "clamp_min_"),
    "_foreach_copy_": partial(_for_each, "copy_"),
    "_amp_foreach_non_finite_check_and_unscale_": _unscaled,
    "_amp_update_scale_": _next_scale,
}
