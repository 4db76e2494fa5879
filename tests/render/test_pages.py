import pytest

from basalt_cert.certificate.store import read_certificate
from tests.support import VERSION_1, save, stored, with_hostile_names


def opened(browser, path, width=1100):
    """The page, and all that it fetched, logged or popped up."""
    page, noises = browser.new_page(viewport={"width": width, "height": 800}), []
    page.on("request", lambda request: request.url == path.as_uri() or noises.append(request.url))
    for event in ("console", "pageerror", "dialog"):
        page.on(event, lambda message: noises.append(message))
    page.goto(path.as_uri())
    return page, noises


@pytest.mark.parametrize("name", ["certificate.json", "evidence.json", "soak.json"])
def test_a_certificate_leads_with_defects_or_score_offline_and_fits_a_phone(browser, tmp_path, name):
    predicate = read_certificate(VERSION_1 / name).predicate
    page, noises = opened(browser, save(tmp_path / "c.html", predicate), width=375)
    figure = page.locator(".figures b").first
    assert figure.inner_text() == f"{predicate.vendors[0].pass_percent:.1f}%"
    assert page.locator(".defects li, .figures b").first.bounding_box()["y"] < 500
    assert page.evaluate("document.documentElement.scrollWidth") <= 375
    assert noises == []


def test_hostile_names_stay_text_on_every_page(browser, kcert):
    hostile, plain = (
        save(kcert.folder / "c.html", with_hostile_names(stored())),
        save(kcert.folder / "a.json", stored()),
    )
    assert kcert("report", hostile).status == kcert("compare", plain, hostile, "--html=diff.html").status == 0
    for path in (hostile, kcert.written(".html"), kcert.folder / "diff.html"):
        page, noises = opened(browser, path)
        assert page.locator("img").count() == 0
        assert "<img src=x onerror=alert(1)>" in page.inner_text("main")
        assert noises == []


def test_a_cell_of_the_report_opens_to_its_witnesses(browser, kcert):
    kcert("report", save(kcert.folder / "a.json", stored()))
    page, _ = opened(browser, kcert.written(".html"))
    witness = page.locator(".problem").first
    assert not witness.is_visible()
    page.locator(".grid td.fail a").first.click()
    witness.wait_for(timeout=10_000)
    assert "kcert replay a.json" in witness.inner_text()
