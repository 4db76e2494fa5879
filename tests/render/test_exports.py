import csv
import io
from xml.etree import ElementTree

import pytest

from basalt_cert.render.exports import to_csv, to_junit, to_markdown
from tests.support import save, stored, with_hostile_names


def test_junit_counts_every_check_and_keeps_names_as_text():
    root, counts = ElementTree.fromstring(to_junit(with_hostile_names(stored()))), stored().vendors[0].counts
    assert len(root.findall(".//testcase")) == int(root.get("tests")) == sum(counts.values())
    assert len(root.findall(".//failure")) == int(root.get("failures")) == counts["fail"]
    assert "<img src=x" in root.find("testsuite").get("name")


def test_csv_has_a_row_a_check_and_no_formula():
    rows = list(csv.DictReader(io.StringIO(to_csv(with_hostile_names(stored())))))
    assert len(rows) == sum(stored().vendors[0].counts.values())
    assert rows[0]["device"].startswith("'=cmd")
    assert not any(cell.startswith("=") for row in rows for cell in row.values())


def test_markdown_holds_no_markup_of_the_users():
    from markdown_it import MarkdownIt

    html = MarkdownIt().enable("table").render(to_markdown(with_hostile_names(stored())))
    assert html.count("<tr>") == 3 + stored().vendors[0].counts["fail"]
    assert "<img" not in html
    assert "<code" not in html


@pytest.mark.parametrize(
    "command", [["show", "c.json"], ["report", "c.json"], ["compare", "plain.json", "c.json"]]
)
def test_the_terminal_shows_hostile_names_as_text(kcert, command):
    save(kcert.folder / "c.json", with_hostile_names(stored()))
    save(kcert.folder / "plain.json", stored())
    result = kcert(*command)
    assert result.status == 0, result.err
    assert "\x1b" not in result.out
    assert "[red]" in result.out
