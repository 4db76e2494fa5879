"""Against a real sshd on loopback. Every node is that one server, and tells by its name how to behave."""

import getpass
import os
import shlex
import shutil
import signal
import socket
import subprocess
import time
from pathlib import Path

import pytest

from basalt_cert.errors import InputError
from basalt_cert.runs.fleet.ssh import command_line, node_names
from tests.support import COMMAND, HOSTILE

# Both are honest, but they round differently.
KERNELS = """
import os
import numpy as np

def reduce_sum(x):
    wide = np.float64 if os.environ["KCERT_NODE"] == "odd" else np.float32
    return x.sum(axis=-1, dtype=wide).astype(x.dtype)

def matmul(a, b):
    return a @ b
"""
QUICK = ["--device=cpu", "--stack=kernels.py", "--contract=C-ORD-01", "--level=quick", "--no-audit"]


@pytest.fixture(scope="module")
def ssh_options(tmp_path_factory):
    sshd, folder = shutil.which("sshd", path="/usr/sbin:/usr/bin"), tmp_path_factory.mktemp("sshd")
    if not sshd:
        pytest.skip("needs sshd: apt install openssh-server")
    if os.getuid() == 0:
        Path("/run/sshd").mkdir(exist_ok=True)
    for name in ("host", "user"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / name], check=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    settings = [
        f"ListenAddress=127.0.0.1:{port}",
        f"HostKey={folder}/host",
        f"AuthorizedKeysFile={folder}/user.pub",
    ]
    settings += ["StrictModes=no", "PidFile=none", "PasswordAuthentication=no", "UsePAM=yes"]
    command = [sshd, "-D", "-e", "-f", os.devnull, *(f"-o{setting}" for setting in settings)]
    with (folder / "log").open("w") as log, subprocess.Popen(command, stderr=log) as server:
        while "listening" not in (folder / "log").read_text():
            assert server.poll() is None, (folder / "log").read_text()
            time.sleep(0.05)
        options = [
            "HostName=127.0.0.1",
            f"Port={port}",
            f"User={getpass.getuser()}",
            f"IdentityFile={folder}/user",
        ]
        options += ["StrictHostKeyChecking=no", f"UserKnownHostsFile={folder}/known", "LogLevel=error"]
        yield [f"--ssh-option={option}" for option in options]
        server.terminate()


@pytest.fixture
def fleet(kcert, ssh_options, new_home, monkeypatch):
    monkeypatch.setenv("KCERT_HOME", new_home("head"))
    kcert.write("site/kernels.py", KERNELS)
    kcert.write(
        "node.sh",
        f"""
        cd {shlex.quote(str(kcert.folder))}/site
        echo "Welcome to $KCERT_NODE"
        if [ "$KCERT_NODE" = hung ] && [ ! -e mended ]; then
          while printf . >&2; do sleep 1; done
        fi
        KCERT_HOME="homes/$KCERT_NODE" exec {shlex.join(COMMAND)} "$@"
        """,
    )
    return ["fleet", *ssh_options, f"--remote-command=sh {kcert.folder}/node.sh", "--json"]


def statuses(result):
    return {node["name"]: node["status"] for node in result.predicate["fleet"]["nodes"]}


def test_dead_and_hung_nodes_are_named_and_the_odd_device_is_flagged(kcert, fleet):
    # The server refuses the first of these, whose user does not exist.
    nodes = "nobody-here@dead,gpu[1-2],odd,hung"
    result = kcert(
        *[part for part in fleet if "User=" not in part], nodes, *QUICK, "--timeout=40s", "--seed=7"
    )
    assert statuses(result) == dict.fromkeys(("gpu1", "gpu2", "odd"), "certified") | {
        "nobody-here@dead": "unreachable",
        "hung": "timed_out",
    }
    [odd] = result.predicate["odd_devices"]
    assert result.predicate["entries"][odd["entry"]]["name"].startswith("odd:")
    assert len({source["signer"] for source in result.predicate["sources"]}) == 3
    assert result.status == 1
    page = kcert.written(".html").read_text().partition("<script")[0]
    assert all(word in page for word in ("dead", "hung", "Odd devices"))

    (kcert.folder / "site/mended").touch()
    retried = kcert(*fleet, "hung", "--retry", kcert.written())
    assert statuses(retried) == statuses(result) | {"hung": "certified"}
    assert retried.predicate["fleet"]["seed"] == 7
    assert len(list(kcert.folder.glob("site/reports/*.json"))) == len(retried.predicate["sources"]) == 4


def test_a_changed_key_is_flagged_until_it_is_accepted(kcert, fleet):
    soak = [*fleet, "gpu1", "--soak=0.2s", "--device=cpu", "--stack=kernels.py"]
    assert kcert(*soak).status == 0
    shutil.rmtree(kcert.folder / "site/homes")
    changed = kcert(*soak)
    assert (changed.status, statuses(changed), changed.predicate["sources"]) == (
        1,
        {"gpu1": "key_changed"},
        [],
    )
    assert kcert(*soak, "--accept-changed-keys").status == 0


def test_ctrl_c_reports_what_has_arrived(kcert, fleet):
    process = kcert.start(*fleet, "gpu1,hung", *QUICK)
    while not list(kcert.folder.glob("reports/nodes/*.json")):
        assert process.poll() is None
        time.sleep(0.1)
    time.sleep(0.5)
    process.send_signal(signal.SIGINT)
    out, _ = process.communicate(timeout=60)
    assert process.returncode == 3
    assert '"interrupted"' in out
    assert '"certified"' in out


def test_a_node_without_kcert_says_so(kcert, ssh_options):
    result = kcert("fleet", "gpu1", *ssh_options, "--remote-command=no-such-kcert", "--json")
    assert (result.status, statuses(result)) == (3, {"gpu1": "failed"})
    assert "not found" in result.predicate["fleet"]["nodes"][0]["detail"]


def test_hostile_text_reaches_the_node_as_text():
    line = command_line(HOSTILE, "printf '%s\\0' \"$KCERT_NODE\"", [HOSTILE])
    assert subprocess.check_output(line, shell=True, text=True).split("\0") == [
        HOSTILE,
        HOSTILE,
        "--json",
        "",
    ]


@pytest.mark.parametrize(
    "pattern", ["gpu[1-", "-oProxyCommand=x", "a;b", "$(id)", "n[1-999999999]", "a[1-999]b[1-999]", ""]
)
def test_what_is_no_node_set_is_refused(pattern):
    with pytest.raises(InputError):
        node_names(pattern)
