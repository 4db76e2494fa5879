"""Consoles on which users' text stays text."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Lock
from typing import Any

from rich import box
from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    TaskID,
    TextColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)
from rich.table import Table
from rich.text import Text

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
_PIPE_WIDTH, _NARROW = 120, 72


def printable(content: object) -> str:
    """With no control character that could move the cursor or repaint the screen."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], str(content))


def text(content: object, style: str = "") -> Text:
    return Text(printable(content), style)


def console(stderr: bool = False) -> Console:
    piped = not (sys.stderr if stderr else sys.stdout).isatty()
    return Console(
        stderr=stderr, markup=False, highlight=False, emoji=False, width=_PIPE_WIDTH if piped else None
    )


def say(content: object, style: str = "", stderr: bool = False) -> None:
    """One line, left to the terminal to wrap, so that paths and commands can be copied."""
    console(stderr).print(text(content, style), soft_wrap=True)


def indented(content: RenderableType, by: int = 6) -> Padding:
    return Padding(content, (0, 0, 0, by), expand=False)


def table(*headers: str, right: tuple[str, ...] = ()) -> Table:
    made = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for header in headers:
        made.add_column(text(header), justify="right" if header in right else "left", overflow="fold")
    return made


def fitted(wide: Table, out: Console, *expendable: str) -> Table:
    """On a narrow terminal, fewer columns read better than words cut in two."""
    if out.width < _NARROW:
        wide.columns = [column for column in wide.columns if str(column.header) not in expendable]
    return wide


def row(into: Table, *cells: object) -> None:
    into.add_row(*(cell if isinstance(cell, Text) else text(cell) for cell in cells))


@contextmanager
def progress_bars() -> Iterator[Any]:
    """Yields the runner's progress callback. Off a terminal it prints one line as each task ends."""
    errors = console(stderr=True)
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(20),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TimeRemainingColumn(compact=True),
        TextColumn("{task.fields[step]}", markup=False),
    )
    tasks: dict[str, TaskID] = {}
    with Progress(*columns, console=errors, disable=not errors.is_terminal, refresh_per_second=4) as bars:
        adding = Lock()

        def report(task: str, step: str, done: int, total: int) -> None:
            with adding:  # Each job reports from a thread of its own.
                if task not in tasks:
                    tasks[task] = bars.add_task(printable(task), step="")
            bars.update(tasks[task], completed=done, total=total, step=printable(step))
            if done == total and not errors.is_terminal:
                say(f"{task}: {step}", stderr=True)

        yield report
