"""From the nodes' answers to certificates on disk. Each is saved as it arrives, so none waits on another."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from basalt_cert.certificate import keys, store
from basalt_cert.certificate.report_model import Fleet, Node
from basalt_cert.errors import KcertError
from basalt_cert.runs.fleet.ssh import Answer, Ssh, run_on

_SSH_FAILED = 255
_FOLDER = "nodes"


def collect(
    before: Fleet,
    names: Sequence[str],
    ssh: Ssh,
    out: Path,
    accept_changed_keys: bool,
    progress: Callable[[str, str, int, int], None],
) -> Fleet:
    """The fleet, with these nodes' results in place of any earlier ones. Ctrl-C keeps what has arrived."""
    results: dict[str, Node] = {}

    def answered(answer: Answer) -> None:
        node = results[answer.node] = _result(answer, before.seed, ssh, out, accept_changed_keys)
        certified = sum(each.status == "certified" for each in results.values())
        latest = f"{node.name} {node.status.replace('_', ' ')}"
        progress(
            "nodes",
            latest if len(results) < len(names) else f"{certified} of {len(names)} certified",
            len(results),
            len(names),
        )

    if names:
        progress("nodes", "connecting", 0, len(names))
    with suppress(KeyboardInterrupt):
        run_on(names, before.arguments, ssh, answered)
    nodes = {node.name: node for node in before.nodes}
    for name in names:
        node, earlier = results.get(name) or Node(name=name, status="interrupted"), nodes.get(name)
        # A node that is down now does not take back what it showed before.
        keeps = earlier and node.status != "certified"
        nodes[name] = replace(node, earlier=earlier.standing) if earlier and keeps else node
    return replace(before, nodes=tuple(nodes.values()))


def _result(answer: Answer, seed: int, ssh: Ssh, out: Path, accept_changed_keys: bool) -> Node:
    name, said = answer.node, " ".join(filter(None, answer.last_errors))
    if answer.output:  # A whole certificate counts, even from a node that hung on its way out.
        try:
            return _saved(name, _certificate_in(answer, seed), out, accept_changed_keys)
        except KcertError as error:
            said = str(error)
    if answer.status is None:
        return Node(
            name=name, status="timed_out", detail=f"No certificate after {ssh.seconds:g} s. {said}".strip()
        )
    if answer.status == _SSH_FAILED:
        return Node(name=name, status="unreachable", detail=said)
    return Node(name=name, status="failed", detail=f"Exit status {answer.status}. {said}".strip())


def _certificate_in(answer: Answer, seed: int) -> store.Certificate:
    # The document's last line is its only "}" in the first column. A logout script may print after it.
    text = "".join(answer.output.decode(errors="replace").partition("\n}")[:2])
    certificate = store.as_certificate(store.parse_envelope(text, "its answer"), "its answer")
    if certificate.predicate.seed != seed:
        raise KcertError("its answer is a certificate of another run: the seed differs")
    return certificate


def _saved(name: str, certificate: store.Certificate, out: Path, accept_changed_keys: bool) -> Node:
    envelope = certificate.envelope
    enrolled = keys.enrol(name, envelope.signer, accept_changed_keys)
    # Under a suffix that `report` passes over, if its key is in doubt.
    texts = {".json" if enrolled else ".untrusted": envelope.to_json()}
    (path,) = store.write_together(out / _FOLDER, store.file_stem(name, certificate.predicate.created), texts)
    file = f"{_FOLDER}/{path.name}"
    if enrolled:
        return Node(name=name, status="certified", certificate=file)
    detail = f"It now signs with {envelope.signer_id}. If you know why, give --accept-changed-keys."
    return Node(name=name, status="key_changed", detail=detail, certificate=file)
