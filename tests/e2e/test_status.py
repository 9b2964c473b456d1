"""What status says of a real window that was lost."""

import time

from testkit.processes import QUICK, wait_for


def test_a_window_lost_to_the_model_is_told_in_the_past_until_its_write_has_gone(server, gate, bank):
    server.control(fail_on=" ", fail_status=503)
    bank.submit("d", "Alice keeps bees.")
    start, end = (time.strftime("%H:%M", time.gmtime(time.time() + ahead)) for ahead in (0, 90))
    gate.reload(timezone="UTC", windows=[{"start": start, "end": end}], drain=QUICK)
    wait_for(lambda: time.sleep(0.5) or not gate.admin("status")["in_window"], 120)
    wait_for(lambda: not gate.admin("status")["running"])
    server.control(fail_on=None)
    gate.stop()

    verdict = gate.start().admin("status")["verdict"]
    assert (verdict["code"], verdict["text"].endswith("the model was failing.")) == ("overdue", True)
    (window,) = gate.admin("history")["periods"]
    assert (window["failed"], round(window["until"]) % 60, gate.metric("healthy")) == (True, 0, 0)
    gate.drain()
    assert (gate.admin("status")["problems"], bank.on(server).text("d")) == ([], "Alice keeps bees.")
