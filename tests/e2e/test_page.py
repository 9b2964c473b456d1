"""The operator's page in headless Chromium. Set HSGATE_SCREENSHOTS to a folder to keep what it looked like."""

import os
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from testkit.bank import Bank
from tests.e2e.conftest import program
from tests.e2e.test_clients import in_a_thread
from tests.support.servers import serving

MARKUP = "<img src=x onerror=alert(1)><script>alert(2)</script>"


@pytest.fixture
def browse(tmp_path):
    chromium = program("chromium")

    def browse(use, **options):
        def run():
            with sync_playwright() as playwright:
                browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-quic"])
                use(browser.new_page(**options))

        in_a_thread(run)

    return browse


@pytest.mark.parametrize(("scheme", "width"), [("light", 1000), ("dark", 360)])
def test_the_page_shows_the_queue_and_acts_on_it(server, gate, bank, browse, tmp_path, scheme, width):
    server.control(fail_on="POISON")
    bank.submit(MARKUP, "POISON")
    gate.drain()
    server.control(fail_on=None)
    Bank(gate.http, "<b>bank").submit("d", "text")
    requested, problems = [], []

    def use(page):
        page.on("request", lambda request: requested.append(request.url))
        page.on("console", lambda message: problems.append(message.text))
        page.on("pageerror", lambda error: problems.append(error))
        page.goto(gate.cli("page").stdout.strip())
        expect(page.locator("#reason")).to_contain_text("No window is open")
        expect(page.locator("#aside-list")).to_contain_text(MARKUP)
        expect(page.locator("#banks")).to_contain_text("<b>bank")
        assert (page.locator("main img, main script").count(), page.url) == (0, f"{gate.url}/admin/")
        assert page.evaluate("() => document.documentElement.scrollWidth") <= width
        page.screenshot(path=Path(os.environ.get("HSGATE_SCREENSHOTS", tmp_path)) / f"{scheme}.png", full_page=True)

        for button, state in (("Pause", "paused"), ("Resume", "waiting")):
            page.get_by_role("button", name=button).click()
            expect(page.locator("#state")).to_have_text(state)
        page.get_by_role("button", name="Retry").click()
        expect(page.locator("#waiting")).to_have_text("2 documents")
        page.get_by_role("button", name="Flush now").click()
        expect(page.locator("#waiting")).to_have_text("0 documents", timeout=20_000)

    browse(use, color_scheme=scheme, viewport={"width": width, "height": 700})
    assert (bank.on(server).text(MARKUP), problems) == ("POISON", [])
    assert all(url.startswith(gate.url) for url in requested)


def test_without_the_token_it_names_no_bank_and_another_site_can_do_nothing(gate, bank, browse):
    bank.submit("d", "text")

    def use(page):
        page.goto(f"{gate.url}/admin")
        expect(page.locator("#waiting")).to_have_text("1 document")
        assert bank.name not in page.content()
        page.get_by_label("need the token").fill(gate.token)
        page.get_by_role("button", name="Show them").click()
        expect(page.locator("#banks")).to_contain_text(bank.name)

        form = f'<form method="post" action="{gate.url}/admin/pause"><button>go</button></form>'.encode()
        with serving(lambda request: request.reply(200, form, ("Content-Type", "text/html"))) as other_site:
            page.goto(other_site)
            with page.expect_response("**/admin/pause") as answer:
                page.get_by_role("button").click()
        assert answer.value.status == 403

    browse(use)
    assert gate.metric("paused") == 0
