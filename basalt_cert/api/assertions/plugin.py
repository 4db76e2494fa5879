"""The hooks of `pytest --kcert`. A test runs as it would; what kcert found is added to its report."""

import sys
import time
from collections.abc import Callable, Generator
from contextlib import ExitStack, nullcontext
from functools import wraps
from pathlib import Path
from types import FrameType
from typing import Any
from unittest.mock import patch

import msgspec
import pytest
import torch
from torch.testing._comparison import TensorLikePair
from torch.utils._python_dispatch import _disable_current_modes

from basalt_cert.api.assertions import summary
from basalt_cert.api.assertions.judging import Comparer, Comparison, gain_allowed
from basalt_cert.certificate.model import now
from basalt_cert.errors import InputError, describe
from basalt_cert.numerics.declarations import Declaration, declared_value
from basalt_cert.privacy import scrub
from basalt_cert.render import words
from basalt_cert.worker.watching.evidence import tensors_in
from basalt_cert.worker.watching.history import History
from basalt_cert.worker.watching.launches import on_each_launch

_LIBRARY_FOLDERS = tuple(str(Path(each).parent) for each in (torch.__file__, __file__))


class Judging:
    def __init__(self, config: pytest.Config) -> None:
        self._config, self._created, self._clock = config, now(), time.monotonic()
        self._declarations = list(map(_declaration, config.getoption("kcert_declare")))
        self._comparer = Comparer(self._declarations)
        self._history: History | None = None
        self._test_file = ""
        self._found: list[Comparison] = []  # of the test that is running
        self._by_test: dict[str, list[Comparison]] = {}
        self._written: list[Path] = []
        # Before any test module is imported, so that `from torch import allclose` is seen too.
        hooks = ExitStack()
        config.add_cleanup(hooks.close)
        for owner in (torch, torch.Tensor):
            hooks.enter_context(patch.object(owner, "allclose", self._allclose(owner.allclose)))
        close = self._assert_close(TensorLikePair._compare_regular_values_close)
        hooks.enter_context(patch.object(TensorLikePair, "_compare_regular_values_close", close))
        on_each_launch(self._launch, hooks)

    def _launch(self, name: str, given: dict[str, Any], run: Callable[[], Any]) -> Any:
        with self._history.foreign(tensors_in(given)) if self._history else nullcontext():
            return run()

    def _allclose(self, original: Callable[..., bool]) -> Callable[..., bool]:
        @wraps(original)
        def allclose(
            input: Any, other: Any, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
        ) -> bool:
            held = original(input, other, rtol, atol, equal_nan)
            self._compare(input, other, rtol, atol, held)
            return held

        return allclose

    def _assert_close(self, original: Callable[..., None]) -> Callable[..., None]:
        def compare(pair: Any, actual: Any, expected: Any, **options: Any) -> None:
            held = False
            try:
                original(pair, actual, expected, **options)
                held = True
            finally:
                self._compare(actual, expected, options["rtol"], options["atol"], held)

        return compare

    def _compare(self, actual: Any, expected: Any, rtol: float, atol: float, held: bool) -> None:
        history = self._history
        if not (history and actual.is_floating_point() and expected.is_floating_point() and actual.numel()):
            return
        blank, self._history = Comparison(place=self._place(), held=held), None
        try:
            with (
                _disable_current_modes(),
                torch.inference_mode(False),
                torch.no_grad(),
                torch._C._DisableAutocast(),
            ):
                found = self._comparer.judged(history, blank, actual, expected)
                found.lets_through = gain_allowed(expected, rtol, atol) if found.verdict == "pass" else 0.0
        except Exception as error:  # The test must end as it would have.
            found = msgspec.structs.replace(
                blank, says=f"kcert could not follow it ({describe(error)[:120]})"
            )
        finally:
            self._history = history
        self._found.append(found)

    def _place(self) -> str:
        """The innermost line in the test's own file, or else the first outside PyTorch."""
        frames: list[FrameType] = []
        frame: FrameType | None = sys._getframe()
        while frame:
            if not frame.f_code.co_filename.startswith(_LIBRARY_FOLDERS):
                frames.append(frame)
            frame = frame.f_back
        frame = next((each for each in frames if each.f_code.co_filename == self._test_file), frames[0])
        path = Path(frame.f_code.co_filename)
        root = self._config.rootpath
        return scrub(f"{path.relative_to(root) if path.is_relative_to(root) else path.name}:{frame.f_lineno}")

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        history = self._history = History()
        self._test_file, self._found = str(item.path), []
        try:
            with history:
                return (yield)
        finally:
            history.forget()
            self._history = None

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None, None, None]:
        yield
        if faults := [each for each in self._found if each.verdict == "fail" and each.held]:
            pytest.fail("\n".join(map(_fault_in_words, faults)), pytrace=False)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        found, self._found = (self._found, []) if report.when != "setup" else ([], self._found)
        if report.failed and found and not found[-1].held:
            report.sections.append(("kcert", _failure_in_words(found[-1])))
        # A test that passes with a comparison that did not hold has asked whether two results differ.
        counted = [each for each in found if each.held or report.failed]
        vars(report)["kcert"] = msgspec.json.encode(counted).decode()  # xdist carries it over.
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if found := msgspec.json.decode(getattr(report, "kcert", "[]"), type=list[Comparison]):
            self._by_test.setdefault(report.nodeid, []).extend(found)

    def pytest_sessionfinish(self) -> None:
        if (out := self._config.getoption("kcert_out")) and not hasattr(self._config, "workerinput"):
            seconds, root = time.monotonic() - self._clock, self._config.rootpath
            predicate = summary.predicate(self._by_test, root, self._declarations, self._created, seconds)
            self._written = summary.write(predicate, self._config.invocation_params.dir / out)

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        terminalreporter.section("kcert")
        for line in summary.lines([each for found in self._by_test.values() for each in found]):
            terminalreporter.line(line)
        for path in self._written:
            terminalreporter.line(f"Wrote {path}")


def _declaration(text: str) -> Declaration:
    key, _, value = text.partition("=")
    try:
        return Declaration(key, declared_value(key, value), "--kcert-declare")
    except InputError as error:
        raise pytest.UsageError(f"--kcert-declare {text}: {error}") from None


def _fault_in_words(fault: Comparison) -> str:
    lines = words.explanation(fault.says, fault.witness)
    return "\n  ".join(
        [f"kcert: {fault.place}: the tolerance lets a fault through, in {fault.dtype}.", *lines]
    )


def _failure_in_words(failed: Comparison) -> str:
    if failed.verdict == "pass":
        return f"{failed.place}: that is honest rounding in {failed.dtype}; the tolerance is too tight."
    if failed.verdict == "fail":
        return "\n  ".join(
            [f"{failed.place}: kcert agrees.", *words.explanation(failed.says, failed.witness)]
        )
    return f"{failed.place}: not judged: {failed.says}."
