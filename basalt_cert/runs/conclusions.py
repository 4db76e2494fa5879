"""An op that is offered passes only if its values were judged on ordinary inputs, and sharply enough."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from msgspec.structs import replace

from basalt_cert.judge.results import COARSEST_RESOLUTION, WRONG, Check


def kernel_of(check: Check) -> str:
    return f"{check.op}.{check.dtype}"


def inconclusive(checks: Iterable[Check], is_users: bool) -> dict[str, str]:
    """Why, by op and dtype. It is the user's own choice to run only contracts with no ordinary case."""
    by_kernel: defaultdict[str, list[Check]] = defaultdict(list)
    for check in checks:
        by_kernel[kernel_of(check)].append(check)
    return {kernel: why for kernel, own in by_kernel.items() if (why := _why(own, is_users))}


def _why(checks: Sequence[Check], is_users: bool) -> str:
    if any(check.verdict in WRONG for check in checks):
        return ""
    if not any(check.cases for check in checks) and any(check.declined for check in checks):
        # That is how a library says that it lacks an op, and how anyone says that it has no gradient.
        return "it declined every case" if is_users and not checks[0].op.endswith("_backward") else ""
    finest = min((check.resolution for check in checks if check.resolution), default=None)
    if not any(check.ordinary for check in checks) or (finest and finest <= COARSEST_RESOLUTION):
        return ""
    if finest is None and any(check.declined for check in checks):
        return "it declined every case with ordinary values"
    return "on ordinary values, an error of 10% in every cell would not have been caught"


def without_empty_pass(check: Check, reasons: Mapping[str, str]) -> Check:
    """That an op keeps a NaN in place says little, if it might have returned anything else."""
    if check.verdict != "pass" or kernel_of(check) not in reasons:
        return check
    return replace(check, verdict="not_run", diagnosis=f"No conclusion: {reasons[kernel_of(check)]}.")
