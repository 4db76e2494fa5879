import hashlib

import pytest
from msgspec.structs import replace

from basalt_cert.certificate.keys import known_signers
from basalt_cert.certificate.model import Event
from basalt_cert.certificate.score import scored
from basalt_cert.certificate.store import read_certificate
from basalt_cert.certificate.trust import Trust
from basalt_cert.judge.results import Witness
from basalt_cert.reports.build import build_report
from tests.support import VERSION_1, on_node, save, stored, with_checks, with_run


def report_of(folder, predicates):
    for number, predicate in enumerate(predicates):
        save(folder / f"{number}.json", predicate)
    return build_report(Trust(known_signers()).read_all([folder]))


def test_a_duplicate_counts_once_and_the_newest_stands(tmp_path):
    mended = with_checks(stored(), lambda _, check: check.verdict == "fail", verdict="pass")
    save(tmp_path / "0.html", stored())
    save(tmp_path / "copy.json", stored())
    report = report_of(tmp_path, [stored(), replace(mended, created="2999-01-01T00:00:00Z")])
    assert (report.duplicates, len(report.entries), report.vendors[0].pass_percent) == (1, 1, 100)
    assert [source.stands for source in report.sources] == [False, True]
    assert report.sources[0].file_sha256 == hashlib.sha256((tmp_path / "0.json").read_bytes()).hexdigest()


def test_nobody_climbs_the_ranking_by_offering_less(tmp_path):
    shy = with_checks(stored(), lambda _, check: check.verdict == "fail", verdict="unsupported")
    report = report_of(tmp_path, [stored(), on_node(with_run(shy, vendor="Shy"), "other")])
    assert len({vendor.pass_percent for vendor in report.vendors}) == 2
    assert [(rank.rank, rank.pass_percent) for rank in report.ranking] == [(1, 100), (1, 100)]


def other_bits(predicate):
    return with_checks(predicate, lambda _, check: check.op == "exp", fixed_outputs_digest="0")


def test_the_device_whose_bits_differ_is_flagged(tmp_path):
    report = report_of(
        tmp_path, [on_node(stored(), "a"), on_node(other_bits(stored()), "b"), on_node(stored(), "c")]
    )
    [odd] = report.odd_devices
    assert report.entries[odd.entry].name.startswith("b:")
    assert all(" exp " in check for check in odd.checks)


def test_no_device_is_flagged_without_a_majority_of_its_own_software(tmp_path):
    upgraded = with_run(other_bits(stored()), stack=replace(stored().runs[0].stack, versions={"numpy": "99"}))
    assert not report_of(
        tmp_path / "tie", [on_node(stored(), "a"), on_node(other_bits(stored()), "b")]
    ).odd_devices
    assert not report_of(
        tmp_path / "new", [on_node(stored(), "a"), on_node(stored(), "b"), on_node(upgraded, "c")]
    ).odd_devices


def test_the_command_signs_both_files_and_passes_over_its_own_reports(kcert):
    save(kcert.folder / "in/a.json", stored())
    kcert.write("in/notes.json", '{"not": "ours"}')
    first = kcert("report", "in", "--out=in", "--json")
    assert (first.status, first.predicate["vendors"][0]["pass_percent"]) == (
        0,
        stored().vendors[0].pass_percent,
    )
    assert kcert("verify", *kcert.folder.glob("in/report-*")).status == 0
    assert len(kcert("report", "in", "--json").predicate["sources"]) == 1
    (kcert.folder / "empty").mkdir()
    assert kcert("report", "empty").is_refusal("no certificate", "empty")


def is_failure(_, check):
    return check.verdict == "fail"


@pytest.mark.parametrize(
    "weaker",
    [
        lambda newer: replace(with_checks(newer, is_failure, verdict="not_run"), complete=False),
        lambda newer: with_checks(newer, is_failure, verdict="unsupported"),
        lambda newer: with_checks(newer, is_failure, verdict="pass", relied_on=("accumulator = float16",)),
        lambda newer: replace(with_checks(newer, is_failure, verdict="pass"), level="quick"),
    ],
)
def test_weaker_evidence_erases_no_failure(tmp_path, weaker):
    older = replace(stored(), level="standard")
    report = report_of(tmp_path, [older, weaker(replace(older, created="2999-01-01T00:00:00Z"))])
    assert report.vendors[0].counts["fail"] == older.vendors[0].counts["fail"] > 0


def test_a_short_soak_erases_no_event_of_a_long_one(tmp_path):
    soaked = read_certificate(VERSION_1 / "soak.json").predicate
    event = Event(
        kind="transient", seconds=1, dtype="float32", witness=Witness(case="c", fault="value", detail="d")
    )
    long = scored(replace(soaked, soaks=(replace(soaked.soaks[0], seconds=600, events=(event,)),)))
    short = replace(
        soaked, soaks=(replace(soaked.soaks[0], seconds=5, events=()),), created="2999-01-01T00:00:00Z"
    )
    assert report_of(tmp_path, [long, scored(short)]).vendors[0].counts["fail"] == 1


def test_two_stack_files_of_one_name_are_two_rows_that_can_be_told_apart(tmp_path):
    def at(place, predicate):
        return with_run(
            predicate, stack=replace(stored().runs[0].stack, name="k.py", origin="user", place=place)
        )

    mended = replace(with_checks(stored(), is_failure, verdict="pass"), created="2999-01-01T00:00:00Z")
    entries = report_of(tmp_path, [at("aaaaaa", stored()), at("bbbbbb", mended)]).entries
    assert len({entry.name for entry in entries}) == len({entry.pass_percent for entry in entries}) == 2


def test_only_fail_under_makes_a_report_exit_1(kcert):
    path = save(kcert.folder / "a.json", stored())
    statuses = [
        kcert("report", path, *floor).status for floor in ([], ["--fail-under=50"], ["--fail-under=100"])
    ]
    assert statuses == [0, 0, 1]
