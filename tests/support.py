"""Runs `kcert` as a user does, and makes signed variants of a real certificate."""

import json
import os
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from msgspec.structs import replace

from basalt_cert.certificate import keys, store
from basalt_cert.certificate.page import sign_page
from basalt_cert.certificate.score import scored
from basalt_cert.judge.results import worst
from basalt_cert.render.html import certificate_page

ROOT = Path(__file__).parents[1]
VERSION_1 = ROOT / "tests/fixtures/v1"
RELEASE = ROOT / "tests/fixtures/338f2ca"
COMMAND = [sys.executable, "-m", "basalt_cert"]
HOSTILE = "=cmd|'/c x'!A1 <img src=x onerror=alert(1)></script>[red]\x1b[2J`id`$(id)\n\"&"


@dataclass(frozen=True)
class Result:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def predicate(self):
        return self.json["statement"]["predicate"]

    def checks(self, verdict=None):
        return {
            (contract["id"], check["op"], check["dtype"]): check
            for run in self.predicate["runs"]
            for contract in run["contracts"]
            for check in contract["checks"]
            if verdict in (None, check["verdict"])
        }

    def is_refusal(self, *words):
        """One message, which holds these words."""
        assert (self.status, self.out) == (2, ""), self.err
        assert len(self.err.strip().splitlines()) == 1, self.err
        assert [word for word in words if word not in self.err] == [], self.err
        return True


@dataclass(frozen=True)
class Kcert:
    folder: Path

    def __call__(self, *args, **variables):
        return self.result_of(self.start(*args, **variables))

    def result_of(self, process):
        out, err = process.communicate(timeout=600)
        return Result(process.returncode, out, err)

    def start(self, *args, stdin=None, **variables):
        pipes = {"stdin": stdin, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen(
            [*COMMAND, *map(str, args)],
            cwd=self.folder,
            env=os.environ | variables,
            **pipes,
        )

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"))
        return path

    def judge(self, source, *options, **variables):
        """A quick run of a stack file."""
        self.write("kernels.py", source)
        return self(
            "run", "--device=cpu", "--stack=kernels.py", "--level=quick", "--json", *options, **variables
        )

    def fails_by_assertion(self, script):
        """A reproducer that shows its fault, and needs no kcert."""
        assert "basalt_cert" not in (self.folder / script).read_text()
        ran = subprocess.run([sys.executable, script], cwd=self.folder, capture_output=True, text=True)
        assert ran.stderr.strip().rpartition("\n")[2].startswith("AssertionError"), ran.stderr
        return True

    def written(self, suffix=".json"):
        [path] = self.folder.glob(f"reports/*{suffix}")
        return path


@cache
def stored():
    """NumPy on a CPU, with real failures."""
    return store.read_certificate(VERSION_1 / "certificate.json").predicate


def with_run(predicate, **changes):
    return scored(replace(predicate, runs=(replace(predicate.runs[0], **changes),)))


def with_checks(predicate, where, **changes):
    """`where` is given a contract's ID and a check."""

    def changed(contract):
        checks = tuple(replace(c, **changes) if where(contract.id, c) else c for c in contract.checks)
        return replace(contract, checks=checks, verdict=worst(check.verdict for check in checks))

    return with_run(predicate, contracts=tuple(map(changed, predicate.runs[0].contracts)))


def on_node(predicate, node):
    return replace(predicate, environment=replace(predicate.environment, node=node))


def with_hostile_names(predicate):
    run = predicate.runs[0]
    named = with_run(
        predicate,
        vendor=HOSTILE,
        device=replace(run.device, name=HOSTILE),
        stack=replace(run.stack, name=HOSTILE),
    )
    return on_node(with_checks(named, lambda _, check: check.verdict == "fail", diagnosis=HOSTILE), HOSTILE)


def save(path, predicate, key=None):
    key = key or keys.own_key()
    certificate = store.sign(predicate, key)
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".html":
        path.write_text(sign_page(certificate_page(certificate), certificate.envelope, key))
    else:
        path.write_text(certificate.envelope.to_json())
    return path
