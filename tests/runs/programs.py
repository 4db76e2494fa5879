"""Runs a program under kcert, and reads what was found."""

import subprocess
import sys

PLANTED = 'library = torch.library.Library("aten", "IMPL"); library.impl("{}", {}, "CPU")'


def run_program(kcert, source, *options, args=(), given="", **variables):
    kcert.write("train.py", source)
    command = [sys.executable, "train.py", *args]
    reading = subprocess.Popen(["echo", given], stdout=subprocess.PIPE)
    with reading:
        return kcert(
            "run", "--device=cpu", "--json", *options, "--", *command, stdin=reading.stdout, **variables
        )


def model_of(result):
    [model] = result.predicate["models"]
    return model


def wrong_ops(result):
    return {check["op"]: check for check in model_of(result)["checks"] if check["verdict"] == "fail"}
