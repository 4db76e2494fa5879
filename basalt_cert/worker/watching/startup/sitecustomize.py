"""Python imports this as it starts, in each process of a program that runs under `kcert run --`."""

import os
import sys
from importlib import import_module
from importlib.util import find_spec


def _start() -> None:
    own_folder = __file__.removesuffix(f"{os.sep}sitecustomize.py")
    sys.path[:] = [entry for entry in sys.path if entry != own_folder]
    if not find_spec("basalt_cert"):  # The program has an environment of its own, whose packages come first.
        sys.path += os.environ["KCERT_WATCH_PATH"].split(os.pathsep)
    from basalt_cert.imports import after_import

    after_import("torch", lambda _: import_module("basalt_cert.worker.watching.programs").watch())
    this = sys.modules.pop("sitecustomize")
    sys.modules["sitecustomize"] = import_module("sitecustomize") if find_spec("sitecustomize") else this


_start()
