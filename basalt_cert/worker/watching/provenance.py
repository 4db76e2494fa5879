"""Notices values that did not come from a PyTorch op, as those that a kernel writes through a pointer."""

import zlib
from collections.abc import Iterable
from typing import Any
from weakref import WeakKeyDictionary

import torch


def _checksum(storage: Any) -> int:
    raw = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    return zlib.crc32(raw.cpu().numpy())


def _storages(tensors: Iterable[Any]) -> list[Any]:
    plain = (x for x in tensors if type(x).__torch_dispatch__ is torch.Tensor.__torch_dispatch__)
    dense = (
        x for x in plain if x.layout == torch.strided and not (x.is_meta or x.is_nested or x.is_quantized)
    )
    return list({id(storage := x.untyped_storage()): storage for x in dense}.values())


class Provenance:
    """Keeps a checksum of each block of memory, as the last op that wrote to it left it."""

    def __init__(self) -> None:
        self._checksums: WeakKeyDictionary[Any, int] = WeakKeyDictionary()
        self.has_lent = False  # Real values have left PyTorch, so new tensors may hold what was made of them.

    def note(self, tensors: Iterable[Any]) -> None:
        for storage in _storages(tensors):
            self._checksums[storage] = _checksum(storage)

    def is_foreign(self, tensors: Iterable[Any]) -> bool:
        """Whether other code has written to one of these since. Each such write counts once."""
        found = False
        for storage in _storages(tensors):
            before, now = self._checksums.get(storage), _checksum(storage)
            found |= self.has_lent and storage.nbytes() > 8 if before is None else before != now
            self._checksums[storage] = now
        return found
