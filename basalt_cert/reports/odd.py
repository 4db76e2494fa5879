"""Finds the bad card: among like devices, one whose deterministic outputs are not the majority's."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence

from basalt_cert.certificate.report_model import OddDevice
from basalt_cert.numerics.declarations import behaviour_of
from basalt_cert.reports.standing import Standing


def odd_devices(standing: Sequence[Standing]) -> tuple[OddDevice, ...]:
    groups: defaultdict[Hashable, dict[int, Standing]] = defaultdict(dict)
    for number, each in enumerate(standing):
        device, stack = each.part.device, each.part.stack
        if device and stack:
            groups[each.model, device.driver, stack.digest, frozenset(stack.versions.items())][number] = each
    return tuple(odd for peers in groups.values() for odd in _odd_among(peers))


def _odd_among(peers: Mapping[int, Standing]) -> Iterator[OddDevice]:
    unsteady = _unsteady(peers)
    # Equal digests of the inputs mean the same cases, whatever the level or the contract's wording.
    votes: defaultdict[tuple[str, str, str, str], defaultdict[str, list[int]]] = defaultdict(
        lambda: defaultdict(list)
    )
    for number, each in peers.items():
        for contract, check in each.part.checks:
            if check.fixed_inputs_digest and (check.op, check.dtype) not in unsteady:
                key = contract, check.op, check.dtype, check.fixed_inputs_digest
                votes[key][check.fixed_outputs_digest].append(number)
    dissent: defaultdict[int, list[str]] = defaultdict(list)
    for key, by_digest in votes.items():
        *minorities, majority = sorted(by_digest.values(), key=len)
        dissenters = [number for minority in minorities for number in minority]
        for number in dissenters if len(majority) > len(dissenters) else ():
            dissent[number].append(" ".join(key[:3]))
    usual = Counter(frozenset(each.variables.items()) for each in peers.values()).most_common(1)[0][0]
    for number, checks in sorted(dissent.items()):
        variables = sorted({name for name, _ in usual ^ peers[number].variables.items()})
        yield OddDevice(entry=number, peers=len(peers), checks=tuple(checks), variables=tuple(variables))


def _unsteady(peers: Mapping[int, Standing]) -> set[tuple[str, str]]:
    """The kernels that are declared to vary, or that vary from call to call on half of the devices."""
    varying: Counter[tuple[str, str]] = Counter()
    for each in peers.values():
        varying.update(
            {(c.op, c.dtype) for _, c in each.part.checks if c.witness and c.witness.fault == "bits"}
        )
    first = next(iter(peers.values())).part
    declarations = first.stack.declarations if first.stack else ()
    return {
        kernel
        for kernel in {(check.op, check.dtype) for _, check in first.checks}
        if behaviour_of(declarations, *kernel).determinism == "none" or 2 * varying[kernel] >= len(peers)
    }
