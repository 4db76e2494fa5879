"""Audits files: in batches, on all cores, within a time budget, and never the same bytes twice."""

import hashlib
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from basalt_cert.errors import InputError
from basalt_cert.sass import containers
from basalt_cert.sass.architectures import known_architectures
from basalt_cert.sass.cache import Cache
from basalt_cert.sass.containers import Damage, Entry
from basalt_cert.sass.cubin import FIRST_WIDE_ARCH, WORD_BYTES, Cubin, arch_name, parse_arch, read_cubin
from basalt_cert.sass.discover import cubins_under, expand, kernel_caches, vendor_libraries
from basalt_cert.sass.elf import CorruptError
from basalt_cert.sass.model import CubinAudit, FileAudit
from basalt_cert.sass.summary import code_digest, file_summary, folder_summary, placed

if TYPE_CHECKING:
    from basalt_cert.sass.forms import Decoder

Progress = Callable[[str, str, int, int], None]  # The task, its present step, steps done, steps in all.

_BATCH_BYTES = 48 << 20  # Of unpacked cubins. A batch takes about four times that while it is judged.
_MAX_THREADS = 8
_DIGEST_CHUNK = 16 << 20
_REMEMBERED_BYTES = 4 << 20
_SETTLED_SECONDS = 2
_MAX_PROBLEMS = 100


@dataclass
class _File:
    path: Path
    sha256: str | None = None
    cubins: list[tuple[str, str]] = field(default_factory=list)  # The place and the cache key of each.
    problems: list[str] = field(default_factory=list)
    is_listed: bool = False
    cached: FileAudit | None = None


def audit_paths(
    paths: Iterable[Path | str],
    arch: str | None = None,
    seconds: float | None = None,
    progress: Progress | None = None,
) -> list[FileAudit]:
    """One result for each file, and for each file with GPU code in a folder.

    What `seconds` does not reach is `not_run`. The cubins that it did reach are cached, so the next
    audit goes on from there.
    """
    wanted = parse_arch(arch) if arch else None
    listed = expand(paths)
    if not listed:
        return []
    files = [_File(path) for path in listed]
    with _Auditor(wanted, seconds) as auditor:
        for done, file in enumerate(files):
            if progress:
                progress("audit", file.path.name, done, len(files))
            auditor.add(file)
        auditor.finish()
        audits = [auditor.result(file) for file in files]
    # A folder is mostly files with no GPU code, and those are not news.
    audits = [audit for audit in audits if audit.verdict != "no_code" or listed[Path(audit.path)]]
    if progress:
        total = sum(audit.instructions for audit in audits)
        progress("audit", f"{total:,} instructions", len(files), len(files))
    return audits


def audit_installed(
    arch: str | None = None,
    seconds: float | None = None,
    progress: Progress | None = None,
    more_caches: Iterable[Path] = (),
) -> list[FileAudit]:
    """The vendor's libraries, and then with the time that is left each cache of compiled kernels.

    A cache holds hundreds of small cubins, and gives one result for them all.
    """
    caches = {folder: cubins_under(folder) for folder in (*more_caches, *kernel_caches())}
    libraries = vendor_libraries()
    audits = audit_paths([*libraries, *chain(*caches.values())], arch, seconds, progress)
    by_path = {Path(audit.path): audit for audit in audits}
    results = [by_path.pop(path) for path in libraries if path in by_path]
    for folder, paths in caches.items():
        if members := [by_path.pop(path) for path in paths if path in by_path]:
            results.append(folder_summary(folder, members))
    return results


def newest_common_arch(paths: Iterable[Path | str]) -> str | None:
    """Of the known architectures, the newest among those that the most files have code for."""
    holders: Counter[int] = Counter()
    for path in expand(paths):
        try:
            data = containers.mapped(path)
        except InputError:
            continue
        sizes: Counter[int] = Counter()
        for entry in containers.entries(path, data):
            if isinstance(entry, Entry):
                sizes[entry.arch] += entry.size or len(entry.payload)
        # cuBLASLt lists some architectures for a stub or two, and an audit of those would say nothing.
        holders.update(arch for arch, size in sizes.items() if size * 10 >= max(sizes.values()))
    known = [arch for arch in known_architectures() if holders[arch]]
    return arch_name(max(known, key=lambda arch: (holders[arch], arch))) if known else None


class _Auditor:
    """Threads suffice: unpacking, NumPy and the compiled loops all let go of the interpreter's lock."""

    def __init__(self, arch: int | None, seconds: float | None) -> None:
        self._arch = arch
        self._deadline = None if seconds is None else time.monotonic() + seconds
        self._cache = Cache()
        self._threads = min(_MAX_THREADS, _cores())
        self._pool = ThreadPoolExecutor(self._threads, "kcert-audit")
        self._running: set[Future[dict[str, CubinAudit]]] = set()
        self._batches: dict[int, dict[str, Entry]] = {}  # Still filling; by architecture, then cache key.
        self._batch_bytes: Counter[int] = Counter()
        self._results: dict[str, CubinAudit | None] = {}
        self._decoders: dict[int, Decoder] = {}
        self._lock = threading.Lock()
        self._closed = False

    def __enter__(self) -> "_Auditor":
        return self

    def __exit__(self, *_: object) -> None:
        self._closed = True
        self._pool.shutdown(wait=False, cancel_futures=True)
        self._cache.close()

    def add(self, file: _File) -> None:
        try:
            data = containers.mapped(file.path)
            file.sha256 = self._digest(file.path, data)
            file.cached = self._cache.get(self._file_key(file), FileAudit) if file.sha256 else None
            if file.cached or self._time_left() == 0:
                return
            for entry in containers.entries(file.path, data):
                if isinstance(entry, Damage):
                    file.problems.append(placed(entry.place, entry.problem))
                elif self._arch in (None, entry.arch):
                    file.cubins.append((entry.place, self._queue(entry)))
                if self._time_left() == 0:
                    return
                if len(file.problems) >= _MAX_PROBLEMS:
                    break
            containers.release(data)
        except InputError as error:
            file.problems.append(str(error).removeprefix(f"{file.path}: "))
        file.is_listed = True

    def finish(self) -> None:
        for arch in list(self._batches):
            self._submit(arch)
        self._collect(until=0)

    def result(self, file: _File) -> FileAudit:
        if file.cached:
            return replace(file.cached, path=str(file.path))
        cubins = [(place, self._results[key]) for place, key in file.cubins]
        audit = replace(file_summary(file.path, cubins, file.problems, file.is_listed), sha256=file.sha256)
        if file.sha256 and file.is_listed and not audit.cubins_not_run and not audit.problems:
            self._cache.keep([(self._file_key(file), audit)])
        return audit

    def _file_key(self, file: _File) -> str:
        return f"file {file.sha256} {file.path.suffix} {self._arch}"

    def _time_left(self) -> float | None:
        return None if self._deadline is None else max(0.0, self._deadline - time.monotonic())

    def _digest(self, path: Path, data: memoryview) -> str | None:
        """A large file that has not been touched since it was last read is not read again."""
        status = path.stat()
        key = f"digest {status.st_dev} {status.st_ino} {len(data)} {status.st_mtime_ns} {status.st_ctime_ns}"
        is_stable = len(data) > _REMEMBERED_BYTES and time.time() - status.st_ctime > _SETTLED_SECONDS
        if is_stable and (remembered := self._cache.get(key, str)):
            return remembered
        digest = hashlib.sha256()
        for start in range(0, len(data), _DIGEST_CHUNK):
            if len(data) > _REMEMBERED_BYTES and self._time_left() == 0:
                return None
            digest.update(data[start : start + _DIGEST_CHUNK])
            containers.release(data)
        if is_stable:
            self._cache.keep([(key, digest.hexdigest())])
        return digest.hexdigest()

    def _queue(self, entry: Entry) -> str:
        key = f"cubin {hashlib.sha256(entry.payload).hexdigest()} {entry.packing} {entry.size} {entry.arch}"
        if key not in self._results:
            self._results[key] = self._cache.get(key, CubinAudit)
            if self._results[key] is None:
                batch = self._batches.setdefault(entry.arch, {})
                batch[key] = entry
                self._batch_bytes[entry.arch] += max(entry.size, len(entry.payload))
                if self._batch_bytes[entry.arch] >= _BATCH_BYTES:
                    self._submit(entry.arch)
        return key

    def _submit(self, arch: int) -> None:
        batch = self._batches.pop(arch)
        del self._batch_bytes[arch]
        self._collect(until=self._threads)
        if self._time_left() != 0:
            self._running.add(self._pool.submit(self._judge, arch, batch))

    def _collect(self, until: int) -> None:
        while len(self._running) > until and self._time_left() != 0:
            done, self._running = wait(self._running, self._time_left(), FIRST_COMPLETED)
            for future in done:
                self._results |= future.result()
                self._cache.keep(future.result().items())

    def _judge(self, arch: int, batch: dict[str, Entry]) -> dict[str, CubinAudit]:
        """Runs on a thread of the pool."""
        results, cubins, digests = {}, {}, {}
        for key, entry in batch.items():
            try:
                cubin = _read(entry)
            except CorruptError as error:
                results[key] = CubinAudit(arch=arch, problem=str(error))
                continue
            if cubin.arch in known_architectures() and any(kernel.code for kernel in cubin.kernels):
                cubins[key] = cubin
            else:
                results[key] = _unjudged(cubin)
            digests[key] = code_digest(cubin)
        if cubins and not self._closed:
            from basalt_cert.sass.hazards import audit_cubins

            results |= zip(cubins, audit_cubins(list(cubins.values()), self._decoder(arch)), strict=True)
        return {key: replace(result, code_sha256=digests.get(key)) for key, result in results.items()}

    def _decoder(self, arch: int) -> "Decoder":
        from basalt_cert.sass.forms import Decoder
        from basalt_cert.sass.tables import load_table

        with self._lock:
            if arch not in self._decoders:
                self._decoders[arch] = Decoder(load_table(arch), self._cache)
            return self._decoders[arch]


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _read(entry: Entry) -> Cubin:
    cubin = read_cubin(containers.unpack(entry))
    if cubin.arch != entry.arch and cubin.arch in known_architectures():
        raise CorruptError(f"it is listed as {arch_name(entry.arch)}, but holds {arch_name(cubin.arch)}")
    return cubin


def _unjudged(cubin: Cubin) -> CubinAudit:
    word_bytes = WORD_BYTES if cubin.arch >= FIRST_WIDE_ARCH else WORD_BYTES // 2
    count = sum(len(kernel.code) for kernel in cubin.kernels) // word_bytes
    return CubinAudit(
        arch=cubin.arch,
        supported=False,
        kernels=len(cubin.kernels),
        instructions=count,
        unchecked={arch_name(cubin.arch): count} if count else {},
    )
