"""The operator's page in headless Chromium. Set HSGATE_SCREENSHOTS to a folder to keep what it looked like."""

import os
import random
import re
import shutil
import signal
import sqlite3
import time
from contextlib import closing
from datetime import datetime, timedelta
from importlib.resources import files
from pathlib import Path
from zoneinfo import ZoneInfo

import pytest
from playwright.sync_api import expect, sync_playwright

from hsgate.queue import meta
from testkit.bank import Bank
from testkit.processes import QUICK, GateProcess, wait_for
from testkit.rig import Rig
from tests.e2e.conftest import program
from tests.e2e.test_clients import in_a_thread
from tests.support.servers import serving

MARKUP = "<img src=x onerror=alert(1)><script>alert(2)</script> & #%"
HOUR = 3600
TOLD = [
    "The boiler is serviced on Friday.",
    "I have moved the backups to the small disk.",
    "The guest network is now called heron.",
    "We chose oak for the desk.",
    "My train leaves at 6:40 on Monday.",
]
PHONE = {"color_scheme": "dark", "viewport": {"width": 360, "height": 700}}


@pytest.fixture
def browse(tmp_path):
    """Runs `use(page)` on the gate's page. No script may fail, and nothing may come from elsewhere."""
    chromium = program("chromium")

    def browse(gate, use, *, signed_in=True, **options):
        requested, errors = [], []

        def run():
            with sync_playwright() as playwright:
                browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-quic"])
                page = browser.new_context(**{"viewport": {"width": 1000, "height": 700}} | options).new_page()
                page.on("request", lambda request: requested.append(request.url))
                page.on("pageerror", lambda error: errors.append(error))
                page.on("console", lambda said: "Failed to load" in said.text or errors.append(said.text))
                page.keep = lambda name: keep(page, name)
                page.goto(f"{gate.url}/admin/#token={gate.token}" if signed_in else f"{gate.url}/admin")
                use(page)

        in_a_thread(run)
        assert errors == []
        assert all(url.startswith("http://127.0.0.1:") for url in requested)

    def keep(page, name):
        assert page.evaluate("() => document.documentElement.scrollWidth") <= page.viewport_size["width"]
        page.screenshot(path=Path(os.environ.get("HSGATE_SCREENSHOTS", tmp_path)) / f"{name}.png", full_page=True)

    return browse


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


def set_aside(server, gate, bank, *documents):
    server.control(fail_on="POISON")
    gate.reload(drain=QUICK | {"max_attempts": 1, "batch_seconds": 0})
    for number, document in enumerate(documents):
        bank.append(document, f"POISON {number}", context=f"{number}")
    gate.drain()
    server.control(fail_on=None)


@pytest.mark.parametrize(("name", "options"), [("desktop", {}), ("phone", PHONE)])
def test_an_operator_finds_a_document_and_acts_on_it(server, gate, bank, browse, name, options):
    set_aside(server, gate, bank, MARKUP)
    bank.retain(*({"document_id": f"note {number}", "content": f"<b>text {number}"} for number in range(30)))

    def use(page):
        expect(page.locator("#verdict")).to_contain_text("1 write could not be delivered")
        expect(page.locator("#summary")).to_contain_text("The drain starts on")
        expect(page.locator("#aside")).to_contain_text(MARKUP)
        assert (page.locator("main img, main script").count(), page.url) == (0, f"{gate.url}/admin/")
        page.keep(f"{name}-overview")

        page.locator("#banks").get_by_role("link", name=bank.name).click()
        expect(page.locator("#documents li")).to_have_count(25)
        page.locator("#documents").get_by_role("link", name="Next page").click()
        expect(page.locator("#documents li")).to_have_count(5)
        expect(page.locator("#documents").get_by_role("link", name="Next page")).to_be_focused()
        expect(page.locator("#documents li").first).to_be_in_viewport()
        page.get_by_role("searchbox").fill("NOTE 17")
        page.keyboard.press("Enter")
        expect(page.locator("#documents li")).to_have_count(1)
        expect(page.get_by_role("searchbox")).to_be_focused()
        page.keep(f"{name}-bank")
        page.get_by_role("link", name="note 17").click()
        page.reload()
        button(page, "Show text").click()
        expect(page.locator("pre")).to_have_text("<b>text 17")
        page.keep(f"{name}-document")
        button(page, "Send this document now").click()
        expect(page.locator("#writes")).to_contain_text("That delivery gave 1 fact.", timeout=20_000)
        page.go_back()
        expect(page.get_by_role("searchbox")).to_have_value("NOTE 17")

        button(page, "Drop all its writes…").click()
        expect(page.get_by_role("dialog")).to_contain_text(re.compile(f"Drop 30 writes .* 30 documents in {bank.name}"))
        page.keep(f"{name}-drop")
        page.keyboard.press("Escape")
        expect(button(page, "Drop all its writes…")).to_be_focused()
        assert gate.metric("queue_depth") == 29
        page.keyboard.press("Enter")
        button(page, "Drop for good").click()
        expect(page.get_by_text("Dropped: 30 writes.")).to_be_in_viewport()

    browse(gate, use, **options)
    assert (bank.on(server).ids(), gate.metric("queue_writes"), gate.metric("queue_dead")) == ({"note 17"}, 0, 0)


def test_a_double_click_does_one_thing_and_a_refresh_keeps_focus_and_selection(server, gate, bank, browse):
    set_aside(server, gate, bank, "first", "second", "second", "overtaken")
    bank.submit("overtaken", "newer")
    gate.drain()

    def use(page):
        rows = page.locator("#aside li")
        button(rows.first, "Retry").dblclick(delay=150)
        expect(rows.first).to_contain_text("Queued again: 1 write.")
        button(page, "Pause").dblclick(delay=150)
        expect(page.locator("#state")).to_have_text("paused")
        assert (gate.metric("queue_dead"), gate.metric("paused")) == (3, 1)

        button(rows.last, "Retry").click()
        expect(rows.last.get_by_text("Not applied.")).to_be_in_viewport()
        button(rows.nth(2), "Retry, after 1 earlier").focus()
        page.keyboard.press("Enter")
        expect(rows.nth(2)).to_contain_text("Queued again: 2 writes.")
        page.evaluate("name => getSelection().selectAllChildren(name)", page.locator("#banks a").element_handle())
        Bank(gate.http, "a new bank").submit("d", "text")
        expect(page.locator("#banks li")).to_have_count(2)
        expect(button(page, "Retry, after 1 earlier")).to_be_focused()
        assert page.evaluate("() => getSelection().toString()") == bank.name
        page.keep("outcomes")

    browse(gate, use, **PHONE)


def test_retry_all_and_drop_all_and_a_message_that_is_no_longer_true(server, gate, bank, browse):
    set_aside(server, gate, bank, "first", "second")

    def use(page):
        aside = page.locator("#aside")
        expect(page.locator("#verdict")).to_contain_text("See why under Set aside, below.")
        button(page, "Pause").click()
        expect(page.locator("header")).to_contain_text("Paused until")
        gate.admin("resume")
        expect(page.locator("header")).not_to_contain_text("Paused until")
        expect(button(page, "Pause")).to_be_focused()

        server.control(fail_on="POISON")
        button(page, "Retry all").click()
        expect(aside).to_contain_text("Queued again: 2 writes.")
        gate.drain()
        expect(aside).not_to_contain_text("Queued again")
        page.locator("#banks").get_by_role("link", name=bank.name).click()
        button(page, "Send this bank now").click()
        expect(page.locator("main")).to_contain_text("Not applied. Nothing is waiting here but 2 set-aside writes")
        page.keep("cannot-send")
        page.go_back()
        button(page, "Drop all…").click()
        button(page, "Drop for good").click()
        expect(page.locator("#verdict")).to_have_text("Healthy.")

    browse(gate, use)
    assert gate.metric("queue_dead") == 0


def test_one_search_finds_an_upload_that_waits_for_a_price(server, gate, browse):
    bank, price = Bank(gate.http, f"Émile-Notes-{gate.port}"), [0.41]
    bank.call("PUT", json={}).raise_for_status()
    bank.upload(b"Emile keeps bees.", document_id="Émile's Café.txt").raise_for_status()
    Bank(gate.http).submit("other", "text")

    def use(page):
        expect(page.locator("#details")).to_contain_text("The signal price is 0.41, so its window is shut.")
        page.get_by_role("searchbox").fill(" émile ")
        page.keyboard.press("Enter")
        expect(page.locator("#banks li a")).to_have_text([bank.name, f"{bank.name} / Émile's Café.txt"])
        page.keep("search")
        page.get_by_role("link", name="Café").click()
        button(page, "Show text").click()
        expect(page.locator("pre")).to_have_text("An uploaded file of 17 B.")
        page.get_by_role("link", name="Overview").click()
        price[0] = 0.08
        expect(page.locator("#history")).to_contain_text("2 writes were delivered", timeout=30_000)
        page.keep("signal-window")

    with serving(lambda request: request.reply(200, b'{"price": %g}' % price[0])) as url:
        gate.reload(windows=[{"when": {"url": url, "json": "price", "below": 0.15}}], drain=QUICK)
        browse(gate, use)
    assert bank.on(server).text("Émile's Café.txt") == "Emile keeps bees."
    bank.on(server).settle()


def test_stuck_work_is_released_only_on_the_operators_word(server, gate, bank, browse):
    server.control(delay=600)
    gate.reload(drain=QUICK | {"op_deadline_seconds": 0.5})
    bank.submit("d", "text")
    gate.flush()
    server.control(delay=0)

    def use(page):
        expect(page.locator("#verdict")).to_contain_text("then press Release stuck work.")
        button(page, "Release stuck work").click()
        expect(page.locator("#question")).to_contain_text(f"The retain of {bank.name}/d,")
        page.keep("release")
        button(page, "No, release only what is safe").click()
        expect(page.locator("#verdict")).to_contain_text("may still be storing it")
        button(page, "Release stuck work").click()
        button(page, "Yes, release it").click()
        expect(page.locator("#verdict")).to_contain_text("since its last restart")
        server.stop()
        server.control(finish=True)
        server.start(HINDSIGHT_API_WORKER_ID="another")
        button(page, "Release stuck work").click()
        button(page, "Yes, release it").click()
        expect(page.locator("#verdict")).to_contain_text("Released the retain")

    browse(gate, use, **PHONE)
    gate.drain()
    assert bank.on(server).text("d") == "text"


def test_a_frozen_or_dead_gate_shows_and_an_unanswered_action_is_called_unknown(gate, browse):
    def use(page):
        expect(page.locator("#verdict")).to_have_text("Healthy.")
        gate.process.send_signal(signal.SIGSTOP)
        try:
            expect(page.locator("#state")).to_have_text("stale", timeout=5000)
        finally:
            gate.process.send_signal(signal.SIGCONT)
        expect(page.locator("#state")).to_have_text("idle")

        gate.stop(signal.SIGKILL)
        button(page, "Pause").click()
        expect(page.locator("header")).to_contain_text("No answer from the gate. It may have been applied.")
        expect(page.locator("#stale")).to_contain_text("What is shown is from")
        page.keep("stale")
        page.route("**/admin/flush", lambda route: route.fulfill(status=502, body="<html>Bad gateway"))
        button(page, "Flush now").click()
        expect(page.locator("header")).to_contain_text("No answer from the gate. It may have been applied.")
        gate.start()
        expect(page.locator("header")).to_contain_text("It may have been applied.")
        expect(page.locator("#stale")).to_be_empty(timeout=10_000)

    browse(gate, use)


def test_names_need_the_token_and_another_site_can_do_nothing(gate, bank, browse):
    bank.submit("d", "text")

    def use(page):
        expect(page.locator("#summary")).to_contain_text("1 write to 1 document")
        assert bank.name not in page.content()
        for typed, said in (("wrong", "does not accept"), (f"“{gate.token}”", "quotes"), (gate.token, bank.name)):
            page.get_by_label("need the token").fill(typed)
            button(page, "Show them").click()
            expect(page.locator("body")).to_contain_text(said)

        gate.stop()
        (gate.data / "admin.token").unlink()
        gate.start()
        expect(page.locator("#sign-in")).to_contain_text("may have been changed")
        assert bank.name not in page.content()
        page.keep("signed-out")

        form = f'<form method="post" action="{gate.url}/admin/pause"><button>go</button></form>'.encode()
        with serving(lambda request: request.reply(200, form, ("Content-Type", "text/html"))) as other_site:
            page.goto(other_site)
            with page.expect_response("**/admin/pause") as answer:
                page.get_by_role("button").click()
        assert answer.value.status == 403

    browse(gate, use, signed_in=False)
    assert gate.metric("paused") == 0


def test_a_write_whose_key_was_refused_is_retried_with_a_new_one(locked_server, tmp_path, browse):
    with GateProcess(tmp_path, "http://127.0.0.1:1") as gate:  # It has never reached Hindsight, so it takes any key.
        (bank := Bank(gate.http, key="old-key")).submit("d", "text")
    gate.configure(hindsight_base_url=locked_server.url)

    def use(page):
        button(page, "Retry with a new key…").click()
        page.get_by_role("textbox", name="The new key").fill("right-key")
        page.keep("new-key")
        page.keyboard.press("Enter")
        expect(page.locator("#aside")).to_contain_text("Queued again: 1 write.")

    with gate:
        gate.flush()
        browse(gate, use)
        gate.flush()
    assert Bank(locked_server.http, bank.name, "right-key").text("d") == "text"


def make_up_a_week(db, zone):
    """The model failed for one night."""
    db.executescript("DELETE FROM periods; DELETE FROM samples")
    now, chance, backlog = time.time(), random.Random(1), 0
    today = datetime.now(zone).replace(hour=0, minute=0, second=0, microsecond=0)
    for back in range(7, -1, -1):
        midnight, has_failed, delivered = (today - timedelta(back)).timestamp(), back == 3, 0
        for at in range(int(midnight), int(min(midnight + 24 * HOUR, now - 300)), 300):
            hour = (at - midnight) / HOUR
            people = chance.choice([0, 0, chance.uniform(20, 200)]) if 9 < hour < 23 else 0
            sent = min(backlog, 20) if 1 <= hour < 7 and not has_failed else 0
            backlog, delivered = backlog + int(people / 15) - sent, delivered + sent
            db.execute("INSERT INTO samples VALUES (?, ?, ?, ?)", (at // 300, backlog, people, sent * 14))
            if at + 300 == midnight + 7 * HOUR:
                columns = 'kind, started_at, until, ended, delivered, "left", last_error'
                row = (midnight + HOUR, at + 300, delivered, backlog, "Error code: 500" if has_failed else None)
                db.execute(f"INSERT INTO periods ({columns}) VALUES ('window', ?, ?, 1, ?, ?, ?)", row)
    meta.put(db, "retain_forecast", {"weight": 19, "chunks": 6, "seconds": 48})
    meta.put(db, "savings", {"writes": 2723, "merged": 2210, "operations": 364})


def test_a_note_is_found_by_its_words_before_and_after_its_delivery(server, gate, bank, browse):
    bank.retain({"content": f"Zebulon{gate.port} keeps bees. {MARKUP}"})

    def use(page):
        for part in ("#verdict", "#reason", "[type=search]"):
            expect(page.locator(part)).to_be_in_viewport(ratio=1)
        expect(page.locator("#newest li").first).to_contain_text(f"keeps bees. {MARKUP}")
        page.get_by_role("searchbox").fill(f"bees zebulon{gate.port}")
        page.keyboard.press("Enter")
        expect(page.locator("#hits li")).to_contain_text(["Queued."])
        page.keep("hits")
        gate.drain()
        page.keyboard.press("Enter")
        expect(page.locator("#hits li")).to_contain_text(["Hindsight has it as a fact."], timeout=10_000)
        page.locator("#hits a").click()
        expect(page.locator("#writes")).to_contain_text("That delivery gave 1 fact.")
        assert page.locator("main img, main script").count() == 0

        page.goto(f"{gate.url}/admin/#bank={bank.name}&document=unknown&after=abc&token=an-old-one")
        expect(page.locator("#writes")).to_contain_text("The gate has seen no write to this document")
        page.goto(f"{gate.url}/admin/#bank={bank.name}&after=999")
        expect(page.locator("#documents")).to_contain_text("Nothing is left on this page.")
        page.keep("narrow")

    browse(gate, use, viewport={"width": 320, "height": 568})
    found = gate.cli("find", f"ZEBULON{gate.port}", "--bank", bank.name)
    assert (found.returncode, "Hindsight has it as a fact." in found.stdout) == (0, True)
    assert gate.cli("find", "no-such-word", "--bank", bank.name).returncode == 1


def test_a_new_tab_needs_no_token_and_a_hidden_one_comes_back_fresh(gate, bank, browse):
    bank.submit("d", "text")

    def use(page):
        def set_hidden(hidden):
            page.evaluate(
                """value => {
                    Object.defineProperty(document, "hidden", { value, configurable: true });
                    document.dispatchEvent(new Event("visibilitychange"));
                }""",
                hidden,
            )

        expect(page.locator("#banks")).to_contain_text(bank.name)
        (other := page.context.new_page()).goto(f"{gate.url}/admin/#bank={bank.name}")
        expect(other.locator("#documents li")).to_have_count(1)

        set_hidden(True)
        page.route("**/admin/status?", lambda route: None)  # So that no answer can make it fresh.
        page.clock.set_fixed_time(time.time() + 600)
        set_hidden(False)
        page.evaluate("() => import('./state.js').then(({ update }) => update())")
        assert page.locator("#stale").inner_text() == ""

    browse(gate, use)


@pytest.mark.parametrize(("name", "options"), [("desktop", {}), ("phone", PHONE)])
def test_a_week_is_drawn_in_a_zone_that_has_no_name(server, tmp_path, browse, name, options):
    """With a made-up week. The README's picture is of this."""
    zones = map(ZoneInfo, ["Africa/Johannesburg", "Pacific/Honolulu"])  # Their weeks always have 168 hours.
    daytime = next(each for each in zones if datetime.now(each).hour >= 8)  # So that the window is shut.
    abbreviation = datetime.now(daytime).tzname()
    shutil.copy(files("tzdata") / "zoneinfo" / daytime.key, zone := tmp_path / "my zone")
    gate = GateProcess(
        tmp_path, server.url, {"TZ": str(zone)}, timezone=None, windows=[{"start": "1:00", "end": "7:00"}]
    )
    gate.start().stop()
    with closing(sqlite3.connect(gate.data / "queue.db")) as db, db:
        make_up_a_week(db, daytime)

    def use(page):
        expect(page.locator("#details")).to_contain_text("2,210 writes were merged")
        expect(page.locator("#chart figcaption")).to_contain_text(abbreviation)
        expect(page.locator("#history")).to_contain_text("The last error was: Error code: 500")
        expect(page.locator("#banks li")).to_have_count(2)
        page.keep(f"{name}-day")
        page.locator("#chart figure").hover()
        expect(page.locator("#values")).to_contain_text(re.compile("T, for 5 min: .* waiting at most"))
        button(page, "Show a week").click()
        expect(page.locator(".ticks span")).to_have_count(7)
        page.locator("#chart figure").focus()
        page.keyboard.press("Home")
        expect(page.locator("#values")).to_contain_text(re.compile("for 1 h: .* s for people"))
        page.keep(f"{name}-week")
        page.get_by_text("earlier").click()
        expect(page.locator("#history li").nth(5)).to_be_visible()

    with gate:
        for bank, count in (("assistant", 38), ("notes", 7)):
            for number in range(count):
                Bank(gate.http, bank).append(f"chat {number % 4}", TOLD[number % len(TOLD)])
        browse(gate, use, **options)


def test_status_says_when_hindsight_has_lost_its_database(tmp_path):
    with Rig() as rig, GateProcess(tmp_path, rig.url) as gate:
        assert gate.cli("status").stdout.startswith("Healthy.")
        rig.stop_database()
        wait_for(lambda: gate.admin("status")["verdict"]["code"] == "unhealthy")
