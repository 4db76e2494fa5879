"""Writes docs/schemas/ from the models that read the files.

Run from the repository's root: python -m scripts.write_schemas
"""

import json
from pathlib import Path
from typing import Literal

from msgspec import defstruct, field
from msgspec.json import schema

from basalt_cert.certificate.envelope import STATEMENT_TYPE
from basalt_cert.certificate.model import Predicate
from basalt_cert.certificate.report_model import Report
from basalt_cert.certificate.store import PREDICATE_TYPE, REPORT_TYPE
from basalt_cert.contract.model import Terms
from basalt_cert.devices.profiles import ProfileFile
from basalt_cert.proofs.nki.spec import ProofFile, Range
from basalt_cert.proofs.permutation.spec import Permutation
from basalt_cert.proofs.ptx.spec import Equivalence, Safety

FOLDER = Path(__file__).parents[1] / "docs/schemas"


def signed(kind, predicate):
    subject = defstruct("Described", [("name", str), ("digest", dict[str, str])])
    parts = [("subject", list[subject]), ("predicateType", Literal[kind]), ("predicate", predicate)]
    statement = defstruct("Statement", [*parts, ("type", Literal[STATEMENT_TYPE], field(name="_type"))])
    signature = defstruct("Signature", [("keyid", str), ("sig", str)], forbid_unknown_fields=True)
    return defstruct(
        "Signed", [("statement", statement), ("signatures", tuple[signature])], forbid_unknown_fields=True
    )


def schemas():
    models = {
        "certificate": signed(PREDICATE_TYPE, Predicate),
        "report": signed(REPORT_TYPE, Report),
        "contract": Terms,
        "profile": ProfileFile,
        "proof-equivalence": Equivalence,
        "proof-safety": Safety,
        "proof-permutation": Permutation,
        # The reader takes the ranges one by one, so that a message can name the one at fault.
        "proof-nki": defstruct("Nki", [("ranges", dict[str, Range], {})], bases=(ProofFile,)),
    }
    draft = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return {
        FOLDER / f"{name}.json": json.dumps(draft | schema(model), indent=1) + "\n"
        for name, model in models.items()
    }


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for path, text in schemas().items():
        path.write_text(text)
