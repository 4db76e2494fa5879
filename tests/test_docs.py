"""The manual is true: its examples run, its commands parse, its links lead somewhere, its schemas fit."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import jsonschema
import pytest
import typer.main

from basalt_cert.cli import app
from scripts.write_schemas import FOLDER, schemas
from tests.sass.support import entry, fatbin, library, small
from tests.support import ROOT, VERSION_1

PAGES = sorted(ROOT.glob("docs/*.md"))
each_page_and_the_readme = pytest.mark.parametrize(
    "page", [ROOT / "README.md", *PAGES], ids=lambda page: page.name
)


def blocks(page, language):
    found = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    return [body for name, body in found if re.fullmatch(language, name)]


def shell_lines(page):
    for block in blocks(page, "sh"):
        needed = re.match(r"# needs (.*)\n", block)
        if not needed or shutil.which(needed[1]):
            yield from re.findall(r"^[^#\n].*", block.replace("\\\n", ""), re.MULTILINE)


def write_machine_code(folder):
    (folder / "build").mkdir()
    for name in ("kernel.cubin", "build/kernel.cubin"):
        (folder / name).write_bytes(small())
    (folder / "libkernels.so").write_bytes(library(fatbin(entry(small()))))


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "sh|python")], ids=lambda page: page.name
)
def test_the_examples_run(page, tmp_path, new_home):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    if "reports/examples" in "".join(blocks(page, "sh")):
        (tmp_path / "reports").mkdir()
        (tmp_path / "reports/examples").symlink_to(ROOT / "reports/examples")
    if "kernel.cubin" in "".join(blocks(page, "sh")):
        write_machine_code(tmp_path)
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    variables = os.environ | {"PATH": path, "KCERT_HOME": new_home("reader")}
    commands = [["bash", "-c", line] for line in shell_lines(page)]
    for command in commands + [[sys.executable, "-c", block] for block in blocks(page, "python")]:
        expected = re.search(r"# exit (\d)$", command[-1])
        ran = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
        assert ran.returncode == (int(expected[1]) if expected else 0), (command[-1], ran.stdout, ran.stderr)
        assert "basalt_cert/" not in ran.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_command_stands_in_a_block_that_is_not_run(page):
    others = "".join(blocks(page, r"(?!sh$)\w*"))
    assert re.findall(r"^(?:kcert [a-z]|scripts/|python |pip ).*", others, re.MULTILINE) == []


@each_page_and_the_readme
def test_every_option_that_is_shown_exists(page):
    for line in re.findall(r"^(?:scripts/)?kcert [a-z].*", "".join(blocks(page, r"\w*")), re.MULTILINE):
        own = line.partition(" -- ")[0]  # The rest is another program's.
        words, command = shlex.split(own, comments=True)[1:], typer.main.get_command(app)
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        known = {name for parameter in command.params for name in parameter.opts}
        assert {word for word in words if word.startswith("-")} <= known, line


@each_page_and_the_readme
def test_links_lead_somewhere(page):
    prose = "".join(page.read_text().split("```")[::2])
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_the_schemas_are_those_of_the_models():
    assert {path: path.read_text() for path in FOLDER.iterdir()} == schemas()


@pytest.mark.parametrize(
    ("name", "paths"),
    [
        ("certificate", [VERSION_1 / f"{name}.json" for name in ("certificate", "evidence", "soak")]),
        ("report", [VERSION_1 / "report.json"]),
        ("contract", sorted(ROOT.glob("contracts/*.toml"))),
        ("profile", sorted(ROOT.glob("vendors/*.toml"))),
        *(
            (f"proof-{kind}", sorted(ROOT.glob(f"examples/proofs/{kind}/*.toml")))
            for kind in ("equivalence", "permutation", "safety", "nki")
        ),
    ],
)
def test_real_files_fit_their_schema(name, paths):
    validator = jsonschema.Draft202012Validator(json.loads((FOLDER / f"{name}.json").read_text()))
    assert paths
    assert not validator.is_valid({})
    for path in paths:
        validator.validate((json if path.suffix == ".json" else tomllib).loads(path.read_text()))
