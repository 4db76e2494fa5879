"""A small sample of the instruction words in libraries, which still shows every way in which they vary.

Words are grouped by their form and by which operands are RZ. From each group, words are taken until each bit
that varies there has been seen both clear and set. So a field that the audit's forms overlook is sampled too.
"""

import hashlib
import random
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from basalt_cert.home import cache_dir
from basalt_cert.sass import containers, encoding
from basalt_cert.sass.architectures import known_architectures
from basalt_cert.sass.cubin import WORD_BYTES, Cubin, Kernel, read_cubin
from basalt_cert.sass.encoding import Words

# Few libraries ship code for these, so they also learn from a relative's, where nvdisasm reads it for them.
RELATIVES = {86: [80], 87: [80, 86], 88: [80, 86], 89: [80, 86], 103: [100], 110: [100], 121: [120]}
BATCH_BYTES = 16 << 20
SCHEDULE_BITS = np.uint64(encoding.SCHEDULE_BITS >> 64)
PREDICATE_NUMBERS = np.uint64((0b011_011 << 81 | 0b011 << 87) >> 64)


def cubins_in(paths: Iterable[Path], arch: int | None = None) -> Iterator[tuple[memoryview, Cubin]]:
    for path in paths:
        for entry in containers.entries(path, containers.mapped(path)):
            if isinstance(entry, containers.Entry) and entry.arch in (
                [arch] if arch else known_architectures()
            ):
                data = containers.unpack(entry)
                yield data, read_cubin(data)


def sampled_kernels(paths: Iterable[Path], arch: int, per_file: int, seed: int = 0) -> Iterator[list[Kernel]]:
    """Batches of kernels: a few from each of many cubins, and about `per_file` instructions a file."""
    rng, batch = random.Random(seed), []
    for path in paths:
        found = containers.entries(path, containers.mapped(path))
        entries = [entry for entry in found if isinstance(entry, containers.Entry) and entry.arch == arch]
        left = per_file * WORD_BYTES
        for done, entry in enumerate(rng.sample(entries, len(entries))):
            if left <= 0:
                break
            kernels, share = read_cubin(containers.unpack(entry)).kernels, left / (len(entries) - done)
            for kernel in rng.sample(kernels, len(kernels)):
                if share > 0 and 0 < len(kernel.code) <= per_file * WORD_BYTES // 8:
                    batch.append(replace(kernel, code=memoryview(bytes(kernel.code))))
                    share, left = share - len(kernel.code), left - len(kernel.code)
        if sum(len(kernel.code) for kernel in batch) > BATCH_BYTES // 4:
            yield batch
            batch = []
    yield from [batch] if batch else []


def sampled_words(paths: Iterable[Path], arch: int) -> Words:
    """With no stall, yield, scoreboard or wait bits."""
    found = [samples[arch] for samples in map(_samples, paths) if arch in samples]
    return covering(np.concatenate(found), arch) if found else np.zeros((0, 2), np.uint64)


def _samples(path: Path) -> dict[int, Words]:
    """Kept on disk, since a large library takes a minute to read."""
    stamp = f"{path.resolve()} {path.stat().st_size} {path.stat().st_mtime_ns}"
    kept = cache_dir("sass-samples") / f"{hashlib.sha256(stamp.encode()).hexdigest()}.npz"
    if not kept.exists():
        batches: dict[int, bytearray] = defaultdict(bytearray)
        parts = defaultdict(list)
        for _, cubin in cubins_in([path]):
            batches[cubin.arch] += b"".join(kernel.code for kernel in cubin.kernels)
            if len(batches[cubin.arch]) > BATCH_BYTES:
                parts[cubin.arch].append(covering(encoding.as_words(batches.pop(cubin.arch)), cubin.arch))
        for arch, rest in batches.items():
            parts[arch].append(encoding.as_words(rest))
        np.savez(kept, **{str(arch): covering(np.concatenate(found), arch) for arch, found in parts.items()})
    return {int(arch): words for arch, words in np.load(kept).items()}


def covering(words: Words, arch: int) -> Words:
    words = words & np.array([~np.uint64(0), ~SCHEDULE_BITS])
    return covering_groups(words, _groups(words, arch))


def _groups(words: Words, arch: int) -> np.ndarray:
    low, high = words.T
    keys = encoding.form_keys(np.column_stack([low, high & ~PREDICATE_NUMBERS]), arch)
    # nvdisasm leaves out some operands that are RZ, and names IMAD by whether its factor is a power of two.
    factor = low >> 32
    traits = [slot & 0xFF == 0xFF for slot in (low >> 16, low >> 24, factor, high)]
    traits += [factor == 1, factor & factor - 1 == 0, high >> 17 & 7 == 7, high >> 20 & 7 == 7]
    for trait in traits:
        keys = keys << 1 | trait
    return keys


def covering_groups(words: Words, keys: np.ndarray) -> Words:
    """Each group's first word, and every word that is the first to differ from that one in some bit."""
    if not len(words):
        return words
    order = np.argsort(keys, kind="stable")
    words, keys = words[order], keys[order]
    is_first = np.concatenate([[True], keys[1:] != keys[:-1]])
    group = np.cumsum(is_first) - 1
    taken = [words[is_first]]
    unseen = words ^ taken[0][group]
    while (rows := np.flatnonzero(unseen[:, 0] | unseen[:, 1])).size:
        words, group, unseen = words[rows], group[rows], unseen[rows]
        is_first = np.concatenate([[True], group[1:] != group[:-1]])
        taken.append(words[is_first])
        unseen &= ~unseen[is_first][np.cumsum(is_first) - 1]
    return np.concatenate(taken)
