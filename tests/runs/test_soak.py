import signal
import time

import pytest

FLIPS = """
import numpy as np
calls = 0
def matmul(a, b):
    global calls
    calls += 1
    c = a @ b
    if calls % 1000 == 0:
        c.view(np.uint32)[calls % len(c), 3] ^= np.uint32(1 << {bit})
    return c
"""


def soak(kcert, source, duration):
    kcert.write("k.py", source)
    return kcert("soak", "--device=cpu", "--stack=k.py", f"--duration={duration}", "--json")


@pytest.mark.parametrize("bit", [0, 31])
def test_one_flipped_bit_in_a_thousand_calls_is_a_transient_event(kcert, bit):
    result = soak(kcert, FLIPS.format(bit=bit), "4s")
    [record] = result.predicate["soaks"]
    assert result.status == 1
    assert len(record["events"]) == record["calls"]["float32"] // 1000 > 0
    assert {(event["kind"], event["witness"]["cell"][1]) for event in record["events"]} == {("transient", 3)}


def test_a_fault_that_stays_is_repeatable_and_replays(kcert):
    result = soak(kcert, "def matmul(a, b):\n    return a[:, 1:] @ b[1:]", "0.3s")
    event = result.predicate["soaks"][0]["events"][0]
    assert (result.status, event["kind"]) == (1, "repeatable")
    assert kcert("replay", kcert.written(), event["witness"]["case"]).status == 1


def test_an_honest_device_runs_clean(kcert):
    result = kcert("soak", "--device=opencl:0", "--duration=2s", "--json")
    [record] = result.predicate["soaks"]
    assert (result.status, record["events"], result.predicate["complete"]) == (0, [], True)
    assert record["operations"] > 0
    assert kcert("verify", kcert.written(".html")).status == 0


def test_ctrl_c_signs_what_was_done(kcert):
    kcert.write(
        "k.py",
        "import itertools\nn = itertools.count()\n"
        "def matmul(a, b):\n    if next(n) == 50: open('busy', 'w').close()\n    return a @ b",
    )
    process = kcert.start("soak", "--device=cpu", "--stack=k.py", "--duration=1h")
    while not (kcert.folder / "busy").exists():
        assert process.poll() is None
        time.sleep(0.05)
    process.send_signal(signal.SIGINT)
    assert "interrupted after" in process.communicate(timeout=60)[0]
    assert (process.returncode, kcert("verify", kcert.written()).status) == (3, 0)


@pytest.mark.parametrize("duration", ["soon", "-5s", "0", "10x", "nan"])
def test_a_bad_duration_is_refused(kcert, duration):
    assert kcert("soak", f"--duration={duration}").is_refusal("--duration", "1h30m")
