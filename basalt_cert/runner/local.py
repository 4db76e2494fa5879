"""Stands in for the worker where the function under test lives in this very process."""

import warnings
from typing import TypeVar

import numpy as np

from basalt_cert.runner.bench import Bench
from basalt_cert.runner.messages import Load, Request
from basalt_cert.runner.serve import answer
from basalt_cert.stacks.catalogue import FILE
from basalt_cert.stacks.model import Stack

R = TypeVar("R")


class LocalWorker:
    generation = 1

    def __init__(self, subject: Stack) -> None:
        self.on_host = subject.memory.on_host
        self._subject = subject
        self._benches: dict[int, Bench] = {}

    def start(self) -> None:
        pass

    def stop(self) -> None:
        pass

    def ask(self, request: Request, expected: type[R], seconds: float) -> R:
        reply: object
        if isinstance(request, Load) and request.spec.kind == FILE:
            self._benches[request.slot] = Bench(self._subject)
            reply = self._benches[request.slot].summary()
        else:
            with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
                reply = answer(request, self._benches)
        assert isinstance(reply, expected)
        return reply
