"""When work goes, on real time and real Hindsight. The quick suite has the exact moments."""

import pytest

from testkit.bank import Bank
from testkit.processes import QUICK, wait_for
from tests.support.harness import ALWAYS
from tests.support.servers import serving


@pytest.mark.parametrize(("windows", "drain"), [(ALWAYS, {"quiet_seconds": 0.3}), ([], {"idle_seconds": 0.3})])
def test_nothing_goes_until_a_probe_shows_a_free_gpu(server, gate, bank, windows, drain):
    running, asked = [1], []

    def page(request):
        asked.append(request.path)
        request.reply(200, b"vllm:num_requests_running %d\n" % running[0])

    with serving(page) as url:
        probe = {"url": url, "metric": "vllm:num_requests_running"}
        gate.reload(windows=windows, busy=[probe], drain=QUICK | drain | {"settle_seconds": 0})
        bank.submit("d", "text")
        wait_for(lambda: len(asked) >= 10)
        assert server.calls() == []
        running[0] = 0
        assert wait_for(lambda: bank.on(server).text("d")) == "text"


def test_recall_holds_the_drain(server, gate, bank):
    gate.reload(windows=ALWAYS, drain=QUICK | {"quiet_seconds": 600})
    bank.call("POST", "/memories/recall", json={"query": "bees"})
    bank.submit("d", "text")
    wait_for(lambda: "event=waiting reason=recall" in gate.log)
    assert (gate.admin("status")["reason"], server.calls()) == ("recall", [])


def test_an_old_document_goes_with_no_window(server, gate, bank):
    gate.reload(drain=QUICK | {"max_age_seconds": 0.5})
    bank.submit("d", "text")
    assert wait_for(lambda: bank.on(server).text("d")) == "text"


def test_a_busy_bank_gives_way(gate, bank):
    gate.reload(drain=QUICK | {"batch_seconds": 0})
    for number in range(6):
        bank.submit(f"d{number}", "text")
    Bank(gate.http).submit("late", "text")
    gate.flush()
    delivered = [line for line in gate.log.splitlines() if "event=operation " in line]
    assert ["document=late " in line for line in delivered].index(True) == 4


def test_a_refresh_that_follows_is_waited_for(server, gate, bank):
    direct = bank.on(server)
    direct.consolidates_by_itself(True)
    model = {"name": "m", "source_query": "bees", "trigger": {"refresh_after_consolidation": True}}
    direct.call("POST", "/mental-models", json=model).raise_for_status()
    direct.settle()
    earlier = {operation["id"] for operation in direct.operations()}
    server.control(delay=0.3)
    for name in "ab":
        bank.submit(name, f"{name} keeps bees")
    gate.flush()
    ours = [operation for operation in reversed(direct.operations()) if operation["id"] not in earlier]
    refresh = next(operation for operation in ours if operation["task_type"] == "refresh_mental_model")
    _, second = (operation for operation in ours if operation["task_type"] == "batch_retain")
    assert refresh["status"] not in ("pending", "processing")
    assert refresh["created_at"] < refresh["updated_at"] <= second["created_at"]
