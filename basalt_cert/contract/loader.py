"""Reading and validating contract files. Every error names the file and the key."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from string import Formatter
from typing import Any

import numpy as np
from msgspec.structs import replace

from basalt_cert.contract.expression import parse
from basalt_cert.contract.faults import DERIVED_FAULTS, FAULTS
from basalt_cert.contract.model import (
    BOUND_VARIABLES,
    SIGNATURE_VARIABLES,
    TRAITS,
    Contract,
    SizeList,
    Terms,
    chooses,
)
from basalt_cert.contract.plan import Choices, cases_of, checks_of
from basalt_cert.contract.probes import probe_names
from basalt_cert.errors import InputError, unknown
from basalt_cert.files import read_text, read_toml, write_new
from basalt_cert.home import shipped_dir
from basalt_cert.numerics.formats import FLOAT32, format_name
from basalt_cert.ops.axes import size_range
from basalt_cert.ops.catalogue import Catalogue, shipped_ops
from basalt_cert.ops.model import ROLES, Op, Trait


def contract_id(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,39}", text):
        raise InputError(f"{text!r} is no contract ID: use up to 40 letters, digits, '-', '_' and '.'")
    return text.upper()


def start_contract(name: str, folder: Path) -> Path:
    path = folder / f"{contract_id(name)}.toml"
    starter = read_text(Path(__file__).with_name("starter.toml")).replace("X-NEW-01", contract_id(name))
    if not write_new(path, starter.encode()):
        raise InputError(f"{path}: exists already, and is left as it is")
    return path


def contract_files(path: Path) -> list[Path]:
    """The file itself, or the TOML files in a folder."""
    if not path.is_dir():
        return [path]
    found = sorted(p for p in path.iterdir() if p.suffix.lower() == ".toml" and not p.name.startswith("."))
    if not found:
        raise InputError(f"{path}: no .toml file in this folder")
    return found


def load_contracts(path: Path, catalogue: Catalogue) -> list[Contract]:
    by_id: dict[str, Contract] = {}
    for contract in (load_contract(file, catalogue) for file in contract_files(path)):
        if contract.id in by_id:
            raise InputError(
                f"{contract.path}: id: {contract.id} is also the ID of {by_id[contract.id].path}"
            )
        by_id[contract.id] = contract
    return list(by_id.values())


@cache
def shipped_contracts() -> list[Contract]:
    """The twelve classes in their usual order. The test suite checks their plans, so start-up need not."""
    families = ("PRC", "ORD", "CMP", "EXC")
    contracts = [_read(path, shipped_ops()) for path in contract_files(shipped_dir("contracts"))]
    return sorted(contracts, key=lambda c: ([*families, c.id[2:5]].index(c.id[2:5]), c.id))


def load_suite(catalogue: Catalogue, own: Path | None = None) -> list[Contract]:
    """The shipped contracts and the user's own. One with a shipped contract's ID takes its place."""
    contracts = shipped_contracts() + (load_contracts(own, catalogue) if own else [])
    return list({contract.id: contract for contract in contracts}.values())


def select(suite: Sequence[Contract], patterns: Iterable[str]) -> list[Contract]:
    chosen: set[str] = set()
    for pattern in patterns:
        matches = {contract.id for contract in suite if fnmatchcase(contract.id, pattern.strip().upper())}
        if not matches:
            raise InputError(unknown("contract", pattern, [contract.id for contract in suite]))
        chosen |= matches
    return [contract for contract in suite if not chosen or contract.id in chosen]


def load_contract(path: Path, catalogue: Catalogue) -> Contract:
    contract = _read(path, catalogue)
    with _at(path, "precondition.dtypes"):
        checks = checks_of(contract, catalogue)
        if not checks:
            raise InputError("no op in scope takes any of these")
    with _at(path, "protocol"):
        for op, dtype in checks:
            if not cases_of(contract, op, dtype, Choices("thorough", seed=1)):
                raise InputError(f"none of the probes applies to {op.name}; see `kcert contracts probes`")
    return contract


@contextmanager
def _at(path: Path, key: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}: {key}: {error}") from error


def _drop_retired_keys(table: dict[str, Any]) -> None:
    """Stored contracts may have `extends` and `since`, which never changed what a contract demands."""
    table.pop("extends", None)
    match table:
        case {"protocol": {"sweep": list(sweeps)}}:
            for sweep in sweeps:
                if isinstance(sweep, dict):
                    sweep.pop("since", None)


def _read(path: Path, catalogue: Catalogue) -> Contract:
    terms, digest = read_toml(path, Terms, _drop_retired_keys)
    with _at(path, "id"):
        terms = replace(terms, id=contract_id(terms.id))
    with _at(path, "scope.ops"):
        _require_known("op", terms.scope.ops, catalogue)
        terms = replace(terms, scope=replace(terms.scope, ops=tuple(dict.fromkeys(terms.scope.ops))))
    with _at(path, "scope.where"):
        ops = [
            op for op in catalogue.values() if op.name in terms.scope.ops or _chooses(terms.scope.where, op)
        ]
        if not (terms.scope.ops or terms.scope.where):
            raise InputError("give scope.ops, scope.where or both")
    with _at(path, "tolerance.may_sum_where"):
        _chooses(terms.tolerance.may_sum_where, next(iter(catalogue.values())))
    with _at(path, "precondition.dtypes"):
        dtypes = tuple(dict.fromkeys(map(format_name, terms.precondition.dtypes)))
        terms = replace(terms, precondition=replace(terms.precondition, dtypes=dtypes))
    with _at(path, "postcondition.relation"):
        _check_relation(terms, catalogue)
    with _at(path, "tolerance.bound"):
        _check_bound(terms.tolerance.bound)
    with _at(path, "tolerance.may_sum_in_dtype"):
        _require_known("op", terms.tolerance.may_sum_in_dtype, catalogue)
    with _at(path, "oracle.kind"):
        if terms.oracle.kind == "freivalds" and ([op.name for op in ops], terms.postcondition.relation) != (
            ["matmul"],
            "close",
        ):
            raise InputError("freivalds is for the op matmul alone, under the relation close")
    _check_protocol(path, terms, ops, catalogue)
    _check_signatures(path, terms)
    _check_calibration(path, terms, ops)
    return Contract(terms, path, digest)


def _require_known(kind: str, names: Iterable[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            raise InputError(unknown(kind, name, known))


def _chooses(where: str, op: Op) -> bool:
    try:
        return chooses(where, op)
    except (TypeError, AttributeError, ValueError) as error:
        raise InputError(f"must join {', '.join(TRAITS)} with `and`, `or` and `not`") from error


def _check_relation(terms: Terms, catalogue: Catalogue) -> None:
    relation = terms.postcondition.relation
    for op in (catalogue[name] for name in terms.scope.ops):
        fits = {
            "scheduled": op.batch,
            "scaled": op.homogeneous,
            "reordered": op.summed,
            "ranks_agree": op.has(Trait.COLLECTIVE),
        }
        if not fits.get(relation, True):
            raise InputError(f"{relation!r} does not apply to {op.name}")


def _check_bound(text: str) -> None:
    sample = dict.fromkeys(BOUND_VARIABLES, np.ones(2)) | {"K": 8, "dtype": FLOAT32, "accumulator": FLOAT32}
    bound = parse(text, BOUND_VARIABLES)
    try:
        value = np.asarray(bound.evaluate(sample), np.float64)
    except (TypeError, AttributeError, ValueError) as error:
        raise InputError("mixes numbers and formats: write u(dtype) for a format's roundoff") from error
    if not (value >= 0).all():
        raise InputError("must be zero or more")


def _check_protocol(path: Path, terms: Terms, ops: Sequence[Op], catalogue: Catalogue) -> None:
    probes = probe_names(catalogue)
    axes = {name: None for op in ops for axis in op.friendly for name in (axis, f"{op.family}.{axis}")}

    def check_sizes(key: str, sizes: dict[str, SizeList]) -> None:
        for axis, values in sizes.items():
            with _at(path, f"{key}.{axis}"):
                _require_known("axis of an op in scope", [axis], [*ROLES, *axes])
                for value in values:
                    size_range(value)

    def check_probes(names: Sequence[str]) -> None:
        _require_known("probe", [name.partition(":")[0] for name in names], probes)

    def check_layouts(layouts: Sequence[str], names: Sequence[str]) -> None:
        for name in names if "huge" in layouts else ():
            if name in catalogue and not catalogue[name].batch:
                raise InputError(
                    f"'huge' is for ops whose results are independent along an axis, not for {name}"
                )

    with _at(path, "precondition.layouts"):
        check_layouts(terms.precondition.layouts, terms.scope.ops)
    check_sizes("precondition.sizes", terms.precondition.sizes)
    with _at(path, "protocol.probes"):
        check_probes(terms.protocol.probes)
    for number, sweep in enumerate(terms.protocol.sweep):
        key = f"protocol.sweep[{number}]"
        check_sizes(f"{key}.sizes", sweep.sizes)
        with _at(path, f"{key}.probes"):
            check_probes(sweep.probes)
        with _at(path, f"{key}.layouts"):
            check_layouts(sweep.layouts, sweep.ops or terms.scope.ops)
        with _at(path, f"{key}.where"):
            _chooses(sweep.where, next(iter(catalogue.values())))
        with _at(path, f"{key}.dtypes"):
            _require_known(
                "dtype in the precondition", map(format_name, sweep.dtypes), terms.precondition.dtypes
            )
        with _at(path, f"{key}.ops"):
            _require_known("op in scope", sweep.ops, [op.name for op in ops])


def _check_signatures(path: Path, terms: Terms) -> None:
    for number, signature in enumerate(terms.signature):
        with _at(path, f"signature[{number}].when"):
            try:
                bool(signature.condition.evaluate(SIGNATURE_VARIABLES))
            except (TypeError, AttributeError, ValueError) as error:
                raise InputError("mixes numbers, formats and text") from error
        with _at(path, f"signature[{number}].says"):
            try:
                fields = [field for field in Formatter().parse(signature.says) if field[1] is not None]
            except ValueError as error:
                raise InputError(f"{error}; write {{{{ or }}}} for a brace") from error
            for _, name, spec, conversion in fields:
                _require_known("name", [str(name)], SIGNATURE_VARIABLES)
                if spec or conversion:
                    raise InputError(f"write plain {{{name}}}, with no format")


def _check_calibration(path: Path, terms: Terms, ops: Sequence[Op]) -> None:
    def require_file(name: str) -> None:
        if not (path.parent / name).is_file():
            raise InputError(f"there is no stack file {path.parent / name}")

    with _at(path, "calibration.bad"):
        for name in terms.calibration.bad:
            if name.lower().endswith(".py"):
                require_file(name)
                continue
            _require_known("Bad kernel", [name], FAULTS)
            if FAULTS[name].op not in [op.name for op in ops]:
                raise InputError(f"{name} is a faulty {FAULTS[name].op}, which is not in scope.ops")
    with _at(path, "calibration.derived"):
        _require_known("derived fault", terms.calibration.derived, DERIVED_FAULTS)
    if terms.calibration.good:
        with _at(path, "calibration.good"):
            require_file(terms.calibration.good)
