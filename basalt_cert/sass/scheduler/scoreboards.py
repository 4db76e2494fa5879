"""Chooses a scoreboard for each signal.

Scoreboards are counters, so any choice is correct: a wait is just also a wait for whatever shares it. The aim
is to share where that costs no time, and above all to keep a short wait from covering a trip to memory.
"""

import numpy as np

from basalt_cert.sass import layout
from basalt_cert.sass.encoding import SCOREBOARDS
from basalt_cert.sass.program import Indices
from basalt_cert.sass.scheduler.draft import Draft, Flags
from basalt_cert.sass.scheduler.ordering import COPY_SCOREBOARD

FIELDS = ("write_scoreboard", "read_scoreboard")  # By whether the signal is for a read.

# Rough cycles until a signal comes. They affect only speed.
_TO_MEMORY, _NEARBY, _TO_READ = 500, 30, 20
_SLOW_UNITS = ("load", "texture", "async")
_KEPT_FOR_QUICK = 2  # So many scoreboards never carry a trip to memory.
_LONGEST_WINDOW = 1500  # In instructions. By then any signal has come.
_FORBIDDEN = 1 << 20


class Allocator:
    def __init__(self, draft: Draft, counts_copies: Flags) -> None:
        self._draft, self._counts_copies = draft, counts_copies
        steps = draft.steps
        self._clock = np.cumsum(np.maximum(steps["stall"], 2), dtype=np.int64)
        self._is_slow = draft.of_units(*_SLOW_UNITS)
        # By scoreboard and step: whether a wait is planned, and for how many cycles it would hold the warp.
        self._is_awaited = np.array([steps["waits"] >> number & 1 == 1 for number in range(SCOREBOARDS)])
        self._delays = np.zeros((SCOREBOARDS, len(steps)), np.int64)
        # A DEPBAR whose loads are no longer counted would wait for whatever else used its scoreboard.
        counters = draft.program.forms["counter"][steps["form"]]
        self._is_awaited |= counters == np.arange(SCOREBOARDS)[:, None]
        branches = np.flatnonzero(steps["flow"] == layout.BRANCH)
        branches = branches[steps["first_edge"][branches] < steps["end_edge"][branches]]
        targets = draft.program.edges[steps["first_edge"][branches]]
        self._loop_ends, self._loop_heads = branches[targets <= branches], targets[targets <= branches]
        for is_read, field in enumerate(FIELDS):
            for index in np.flatnonzero(steps[field] < SCOREBOARDS).tolist():
                window = self._window(index, None)
                self._occupy(steps[field][index], window, self._remaining(index, bool(is_read), window))

    def assign(self, index: int, is_read: bool, waiter: int | None) -> None:
        """`waiter` is the first step that will wait for the signal, if one is known."""
        window = self._window(index, waiter)
        remaining = self._remaining(index, is_read, window)
        gates = self._is_awaited[:, window]
        gates[:, -1] = True
        first = gates.argmax(axis=1)
        difference = remaining[first] - self._delays[range(SCOREBOARDS), window[first]]
        # An earlier wait would be held up by this signal, and this signal's own wait by the others.
        costs = np.where(self._is_awaited[range(SCOREBOARDS), window[first]], difference, -difference).clip(0)
        costs += (self._delays[:, window[0]] == 0) * (remaining[0] // 8 + 1)  # An idle one is worth keeping.
        if self._is_slow[index] and not is_read:
            costs[: _KEPT_FOR_QUICK + self._counts_copies[index]] += _FORBIDDEN
        costs[COPY_SCOREBOARD] += 2 * _FORBIDDEN * self._counts_copies[index]
        chosen = int(costs.argmin())
        self._draft.steps[FIELDS[is_read]][index] = chosen
        self._is_awaited[chosen, window[first[chosen]]] |= waiter is not None
        self._occupy(chosen, window, remaining)

    def _window(self, index: int, waiter: int | None) -> Indices:
        """The likeliest way from a signal to its wait: straight on, or around the nearest loop."""
        end = self._draft.program.starts[self._draft.kernel_of[index] + 1] - 1
        if waiter is not None and waiter <= index:
            after = self._loop_ends.searchsorted(index)
            loops = after + np.flatnonzero(self._loop_heads[after:] <= waiter)[:1]
            if len(loops):
                out = np.arange(index + 1, min(self._loop_ends[loops[0]], index + _LONGEST_WINDOW) + 1)
                back = np.arange(max(self._loop_heads[loops[0]], waiter - _LONGEST_WINDOW), waiter + 1)
                return np.concatenate([out, back])
        last = min(waiter if waiter is not None and waiter > index else end, index + _LONGEST_WINDOW)
        return np.arange(min(index + 1, last), last + 1)

    def _remaining(self, index: int, is_read: bool, window: Indices) -> Indices:
        latency = _TO_READ if is_read else _TO_MEMORY if self._is_slow[index] else _NEARBY
        elapsed = np.diff(self._clock[window], prepend=self._clock[index]).clip(2, 15).cumsum()
        return np.asarray((latency - elapsed).clip(1))

    def _occupy(self, scoreboard: int, window: Indices, remaining: Indices) -> None:
        gates = np.flatnonzero(self._is_awaited[scoreboard, window])
        held = window[: gates[0] + 1] if len(gates) else window
        self._delays[scoreboard, held] = np.maximum(self._delays[scoreboard, held], remaining[: len(held)])
