"""One command on many nodes, through ClusterShell."""

import math
import re
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from basalt_cert.certificate.store import MAX_BYTES
from basalt_cert.errors import InputError

try:
    from ClusterShell.Event import EventHandler
    from ClusterShell.NodeSet import NodeSet, NodeSetException
    from ClusterShell.NodeUtils import GroupResolverError, GroupSourceError
    from ClusterShell.Task import task_self
except ImportError as missing:
    raise InputError("this needs ClusterShell: pip install 'basalt-cert[fleet]'") from missing

MAX_NODES = 10_000

# ssh reads a leading "-" as an option, and may pass a name to the shell of a ProxyCommand.
_NAME = re.compile(r"\w[\w.:@-]*", re.ASCII)
_RANGE = re.compile(r"\[(\d{1,18})-(\d{1,18})")
_ERROR_LINES = 3


@dataclass(frozen=True)
class Ssh:
    command: str  # the user's own shell text, which starts kcert
    options: Sequence[str]
    fanout: int
    seconds: float
    connect_seconds: float


@dataclass
class Answer:
    node: str
    output: bytearray = field(default_factory=bytearray)
    last_errors: list[str] = field(default_factory=list)
    status: int | None = None  # None if it ran out of time


def node_names(pattern: str) -> list[str]:
    for piece in pattern.split(","):  # Before ClusterShell expands it.
        if math.prod(int(b) - int(a) + 1 for a, b in _RANGE.findall(piece)) > MAX_NODES:
            raise InputError(f"{pattern!r} names more than {MAX_NODES:,} nodes")
    try:
        nodes = NodeSet(pattern)
    except (NodeSetException, GroupResolverError, GroupSourceError) as error:
        raise InputError(
            f"{pattern!r} is no node set: {error}; write it like 'gpu[001-128],login1'"
        ) from error
    if not 0 < len(nodes) <= MAX_NODES:
        raise InputError(f"{pattern!r} names {len(nodes):,} nodes; give 1 to {MAX_NODES:,}")
    for name in nodes:
        if not _NAME.fullmatch(name):
            raise InputError(f"{name!r} is not a host's name")
    return list(nodes)


def command_line(node: str, command: str, arguments: Sequence[str]) -> str:
    """Under `sh`, whatever the login shell. All but `command` stays text."""
    script = f"export KCERT_NODE={shlex.quote(node)}; {command} {shlex.join([*arguments, '--json'])}"
    return shlex.join(["sh", "-c", script])


def run_on(
    nodes: Sequence[str], arguments: Sequence[str], ssh: Ssh, answered: Callable[[Answer], None]
) -> None:
    task = task_self()
    task.set_default("auto_tree", False)
    task.set_default("stdout_msgtree", False)
    task.set_default("stderr_msgtree", False)
    task.set_info("fanout", ssh.fanout)
    task.set_info("connect_timeout", math.ceil(ssh.connect_seconds))
    task.set_info("ssh_options", shlex.join(f"-o{option}" for option in ssh.options))
    for node in nodes:
        line = command_line(node, ssh.command, arguments)
        listener = _Listener(Answer(node), answered)
        task.shell(line, nodes=node, handler=listener, timeout=ssh.seconds, stderr=True, stdin=False)
    try:
        task.resume()
    finally:
        task.abort(kill=True)


class _Listener(EventHandler):  # type: ignore[misc]
    def __init__(self, answer: Answer, answered: Callable[[Answer], None]) -> None:
        self._answer, self._answered = answer, answered

    def ev_read(self, worker: Any, node: str, sname: str, msg: bytes) -> None:
        answer = self._answer
        if sname == "stderr":
            answer.last_errors = [*answer.last_errors, msg[:400].decode(errors="replace").strip()][
                -_ERROR_LINES:
            ]
        elif len(answer.output) <= MAX_BYTES and (answer.output or msg.strip() == b"{"):  # past any banner
            answer.output += msg + b"\n"

    def ev_hup(self, worker: Any, node: str, rc: int) -> None:
        self._answer.status = rc

    def ev_close(self, worker: Any, timedout: bool) -> None:
        if timedout or self._answer.status is not None:
            self._answered(self._answer)
            self._answer.output.clear()
