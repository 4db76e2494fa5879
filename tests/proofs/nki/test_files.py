"""Proof files and kernel files as people write and save them, and the command on top."""

import json
import random
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from basalt_cert.errors import InputError
from basalt_cert.proofs.nki.prove import check, prove
from basalt_cert.proofs.nki.spec import read_spec
from tests.proofs.nki.corpus import OLDER, proof_file, snippet

ROOT = Path(__file__).parents[3]
COPY = "nl.store(out, nl.load(x))"
ROWS = {"R": (1, 128)}


def kcert(*args):
    command = [sys.executable, "-m", "basalt_cert", "prove", *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, cwd=ROOT)


def test_the_examples_give_what_the_manual_says():
    done = kcert("--json", "examples/proofs/nki/whole_tiles.toml", "examples/proofs/nki/any_depth.toml")
    whole, ragged = json.loads(done.stdout)["proofs"]
    assert (done.returncode, whole["verdict"], ragged["verdict"]) == (1, "proved", "refuted")
    assert set(whole["sources"]) == {"whole_tiles.toml", "matmul.py"}
    finding = ragged["findings"][0]
    assert (finding["where"], finding["witness"]) == ("matmul.py:20", {"M": 128, "N": 512, "K": 129})


def test_a_syntax_error_exits_2_with_its_line(tmp_path):
    done = kcert(snippet(tmp_path, OLDER, "for i in range(3)\n    pass", ["float32[4, 4]"], {}))
    assert (done.returncode, done.stdout) == (2, "")
    assert "line 6: syntax error" in " ".join(done.stderr.split())
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("args", "ranges", "extra", "message"),
    [
        ([], {}, "", r"0 given for kernel\(x, n\)"),
        (["float32[4, 4]", 1, 2], {}, "", "3 given"),
        (["float32[R, 4]"], {"R": (5, 4)}, "", "ranges.R: the range is empty"),
        (["float32[R, 4]"], {"R": (1, 4, 0)}, "", "ranges.R: step"),
        (["float32[R, 4]"], {"R": (1,)}, "", "ranges.R: the key 'max' is missing"),
        (["float32[R, 4]"], {"R": (1, 2**60)}, "", "ranges.R: max"),
        (["float32[R, 4]"], {"R": (-1, 4)}, "", "can be negative"),
        (["float32[R, 4]"], ROWS, "ranges.R.stpe = 2", "did you mean 'step'"),
        (["float32[R, 4]"], ROWS, "grids = [2]", "did you mean 'grid'"),
        (["float32[R, 4]"], ROWS, "target = 'trn9'", "unknown target"),
        (["float32[Rows, 4]"], {"rows": (1, 4)}, "", "did you mean 'rows'"),
        (["flaot32[R, 4]"], ROWS, "", "did you mean 'float32'"),
        (["float32[R, 4"], ROWS, "", "is not a tensor"),
        (["float32[R / 2, 4]"], ROWS, "", "whole numbers"),
        (["float32[4, 4]"], ROWS, "", "no argument uses this range"),
    ],
)
def test_a_bad_proof_file_is_named_before_anything_runs(tmp_path, args, ranges, extra, message):
    with pytest.raises(InputError, match=f"proof.toml: .*{message}"):
        check(snippet(tmp_path, OLDER, COPY, args, ranges, extra))


@pytest.mark.parametrize(
    ("kernel", "message"),
    [("k.py:kernal", "did you mean 'kernel'"), ("k.py", "file.py:function"), ("no.py:f", "cannot be read")],
)
def test_a_kernel_that_is_not_there(tmp_path, kernel, message):
    snippet(tmp_path, OLDER, COPY, [], {})
    with pytest.raises(InputError, match=message):
        check(proof_file(tmp_path, kernel, ["float32[4, 4]"], {}))


def test_a_tensor_of_the_wrong_rank_is_the_proof_files_fault(tmp_path):
    with pytest.raises(InputError, match="takes a tensor of 2 axes, but is given 3"):
        prove(snippet(tmp_path, OLDER, "rows, columns = x.shape", ["float32[4, 4, 4]"], {}), 60)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le"])
def test_files_saved_on_windows_in_a_folder_with_accents(tmp_path, encoding):
    folder = tmp_path / "mes noyaux é"
    folder.mkdir()
    path = snippet(folder, OLDER, f"# déjà vu\n{COPY}", ["float32[R, 4]"], {"R": (1, 200)})
    for file in folder.iterdir():
        file.write_bytes(file.read_text("utf-8").replace("\n", "\r\n").encode(encoding))
    assert [(f.where, f.witness) for f in prove(path, 60).findings] == [("k.py:7", {"R": 129})]


@pytest.mark.parametrize(
    ("spelling", "name"),
    [("fp16", "float16"), ("BF16", "bfloat16"), ("f32", "float32"), ("tf32", "tfloat32"), ("int8", "int8")],
)
def test_spellings_of_dtypes(tmp_path, spelling, name):
    spec = read_spec(snippet(tmp_path, OLDER, COPY, [f" {spelling}[ 4,4 ]"], {}))
    assert spec.builder({}, str).argument("x", spec.args["x"]).dtype.name == name


def test_the_files_own_code_is_never_executed(tmp_path):
    path = snippet(tmp_path, OLDER, COPY, ["float32[4, 4]"], {})
    with (tmp_path / "k.py").open("a") as file:
        file.write(f"\nimport torch_xla\nopen({str(tmp_path / 'ran')!r}, 'w')\nkernel(np.zeros((999, 4)))\n")
    assert prove(path, 60).verdict == "proved"
    assert not (tmp_path / "ran").exists()


def test_any_argument_text_is_read_or_refused_with_a_message(tmp_path):
    words = [
        *[
            "R",
            "n",
            "float32",
            "fp16",
            "nl.",
            "[",
            "]",
            "(",
            ")",
            ",",
            ",",
            "+",
            "-",
            "*",
            "//",
            "/",
            "**",
            "0",
            "1",
            "4",
            "1.5",
            "1e999",
            "None",
            "True",
            "'",
            "=",
            ":",
            "...",
            "é",
            "\\",
            "\x00",
        ]
    ]
    rng, tally = random.Random(0), Counter()
    for _ in range(600):
        text = "".join(rng.choices(words, k=rng.randint(0, 6)))
        args = ["float32[R, 4]", rng.choice([text, f"float32[{text}]"])]
        try:
            tally[prove(snippet(tmp_path, OLDER, COPY, args, {"R": (1, 2)}), 60).verdict] += 1
        except InputError as error:
            assert "proof.toml" in str(error)
            tally["bad"] += 1
    assert set(tally) == {"proved", "bad"}


@pytest.mark.parametrize(("width", "kinds"), [(512, ["oversized_tile"]), (128, [])])
def test_a_tile_far_wider_than_its_contents_is_named_but_not_refuted(tmp_path, width, kinds):
    body = f"""
        tile = nl.ndarray((x.shape[0], {width}), x.dtype, buffer=nl.sbuf)
        tile[:, 0:128] = nl.load(x)
        nl.store(out, tile[:, 0:128])
    """
    proof = prove(snippet(tmp_path, OLDER, body, ["float32[R, 128]"], ROWS), 60)
    assert (proof.verdict, [finding.kind for finding in proof.findings]) == ("proved", kinds)
