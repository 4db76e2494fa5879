"""Finds a short list of steps that still shows a fault."""

from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def fewest(items: list[T], fails: Callable[[list[T]], bool], most_tries: int) -> list[T]:
    """Leaves out ever shorter runs of them, for as long as the rest still fail."""
    size = (len(items) + 1) // 2
    while size and len(items) > 1:
        start = len(items) - size
        while start > -size and most_tries and len(items) > 1:
            rest = items[: max(start, 0)] + items[start + size :]
            most_tries -= 1
            items = rest if rest and fails(rest) else items
            start = min(start, len(items)) - size
        size = min(size // 2 if size < 3 else (size + 1) // 2, len(items) - 1)
    return items
