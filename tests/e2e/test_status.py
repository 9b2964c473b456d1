"""What status and `hsgate show` say of real deliveries."""

import json
import time

from testkit.processes import QUICK, wait_for
from tests.e2e.conftest import each_release


def test_a_window_lost_to_the_model_shows_with_its_error_until_its_write_has_gone(server, gate, bank):
    server.control(fail_on=" ", fail_status=503)
    bank.submit("d", "Alice keeps bees.")
    start, end = (time.strftime("%H:%M", time.gmtime(time.time() + ahead)) for ahead in (0, 90))
    gate.reload(timezone="UTC", windows=[{"start": start, "end": end}], drain=QUICK)
    wait_for(lambda: time.sleep(0.5) or not gate.admin("status")["in_window"], 120)
    wait_for(lambda: not gate.admin("status")["running"])
    server.control(fail_on=None)
    gate.stop()

    verdict = gate.start().admin("status")["verdict"]
    assert verdict["code"] == "failing"
    (window,) = gate.admin("history")["periods"]
    assert (window["failed"], round(window["until"]) % 60, gate.metric("healthy")) == (True, 0, 0)
    assert "503" in window["last_error"]
    gate.drain()
    assert (gate.admin("status")["problems"], bank.on(server).text("d")) == ([], "Alice keeps bees.")


@each_release
def test_a_delivered_write_has_the_number_of_facts_that_hindsight_has(server, gate, bank):
    server.control(by_marks=True)
    bank.submit("alone", "Mark-1 is so. Mark-2 is so. Mark-3 is so.")
    gate.drain()
    bank.upload(b"Mark-4 is so. Mark-5 is so.", document_id="file").raise_for_status()
    gate.drain()
    for name, count in (("alone", 3), ("file", 2)):
        (write,) = json.loads(gate.cli("show", bank.name, name, "--json").stdout)["items"]
        assert (write["state"], write["new_facts"] or write["document_facts"]) == ("delivered", count)
    assert "Hindsight has it as a fact." in gate.cli("find", "mark-2", "--bank", bank.name).stdout
    bank.document("DELETE", "alone").raise_for_status()
    assert "Deleted by a client" in gate.cli("show", bank.name, "alone").stdout
    bank.on(server).settle()
