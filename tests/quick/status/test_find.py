"""Where a write is: its fate for a week, and the search by its words."""

import json

import pytest

from tests.quick.drain.steps import append_to_each, warm
from tests.support.harness import HOUR, TOKEN, Harness

DAY = 24 * HOUR
REDACTS = {"memory_defense": {"enabled": True, "rules": [{"on": "sensitive_data", "action": "redact"}]}}


def writes(h, document, *keys):
    found = h.admin(f"writes?bank=b&document={document}&ended=true&preview=true")["items"]
    return [[each[key] for key in keys] if keys else each["fate"] for each in found]


def find(h, words, **more):
    found = h.admin("find", q=words, **more)
    return [(hit["document"], hit["state"], hit["line"]) for hit in found["items"]], found["notes"]


def test_each_fate_is_told_with_its_time_for_a_week():
    h = Harness(drain={"max_attempts": 1, "batch_seconds": 0})
    h.hindsight.fail_on = "POISON"
    for name, text in [
        ("d", "old"),
        ("d", "new"),
        ("bad", "POISON"),
        *((n, "text") for n in ("dropped", "deleted", "late")),
    ]:
        h.replace(name, text)
    assert writes(h, "d") == ["Superseded by a later replace on Mon 1 Jun 12:00 UTC.", "Queued."]
    h.run(60)
    h.admin("drop", bank="b", document="dropped", waiting=True)
    h.bank("DELETE", "/documents/deleted")
    h.flush()
    h.run(120)
    h.bank("DELETE", "/documents/late")
    h.skip_to(h.now + 7.5 * DAY)
    h.restart()
    h.run(700)
    assert [fate for name in ("d", "bad", "dropped", "deleted", "late", "unknown") for fate in writes(h, name)] == [
        "Superseded by a later replace on Mon 1 Jun 12:00 UTC.",
        "Delivered on Mon 1 Jun 12:01 UTC. That delivery gave 1 fact.",
        "Set aside on Mon 1 Jun 12:01 UTC, after 1 attempt.",
        "Dropped by the operator on Mon 1 Jun 12:01 UTC.",
        "Deleted by a client on Mon 1 Jun 12:01 UTC.",
        "Deleted by a client on Mon 1 Jun 12:03 UTC.",
    ]
    h.skip_to(h.now + DAY)
    h.run(700)
    assert (writes(h, "d"), len(writes(h, "bad"))) == ([], 1)


def test_a_delete_that_hindsight_refuses_changes_no_fate():
    h = Harness(keys={"right"})
    h.replace("d", "text", key="right")
    h.flush()
    assert h.bank("DELETE", "/documents/d", key="wrong").status == 401
    assert writes(h, "d", "state") == [["delivered"]]


def test_in_a_batch_each_document_has_its_own_count():
    h = warm()
    append_to_each(h, "ab")
    h.append("c", "nothing to say")
    h.flush()
    assert [writes(h, name)[0].partition("UTC. ")[2] for name in "ac"] == [
        "The document then had 1 fact.",
        "The document then had 0 facts.",
    ]


def test_the_newest_come_first_page_by_page_and_only_queued_ones_have_a_preview(h):
    for number in range(5):
        h.append("d", json.dumps([{"role": "user", "content": f"Turn {number} é"}]))
        h.flush() if number == 2 else None
    first = h.admin("writes?ended=true&newest=true&preview=true&limit=3")
    rest = h.admin(f"writes?ended=true&newest=true&preview=true&after={first['next']}")
    shown = [(each["write"], each["preview"]) for each in first["items"] + rest["items"]]
    assert shown == [(5, "user: Turn 4 é"), (4, "user: Turn 3 é"), (3, None), (2, None), (1, None)]


def test_words_are_found_in_the_queue_and_in_hindsight_and_the_gate_keeps_no_delivered_text(h):
    h.replace("old", "Alice keeps BEES on the roof.")
    h.flush()
    h.replace("new", json.dumps([{"role": "user", "content": "Hello.\nÉmile wants bees on his roof."}]))
    h.replace("other", "Bees sting.")
    assert find(h, "roof bees") == (
        [
            ("new", "waiting", "user: Émile wants bees on his roof."),
            ("old", "delivered", "Alice keeps BEES on the roof."),
        ],
        [],
    )
    assert (len(find(h, "emile")[0]), find(h, "wasps"), find(h, "bees", bank="c")) == (1, ([], []), ([], []))
    assert "Alice" not in "".join(h.disk.db.iterdump())


def test_a_long_line_is_cut_around_the_word(h):
    h.replace("d", f"{'before ' * 500}needle{' after' * 500}")
    ((_, _, line),), _ = find(h, "needle")
    assert (len(line), line[0], line[-1], "needle" in line) == (162, "…", "…", True)


def test_what_could_not_be_searched_is_said():
    h = Harness(keys={"right"})
    h.replace("old", "bees", key="right")
    h.flush()
    h.replace("new", "bees", key="right")
    assert find(h, "bees") == (
        [("new", "waiting", "bees")],
        ["Delivered text was not searched, since Hindsight needs a key that may read it."],
    )
    assert len(find(h, "bees", key="right")[0]) == 2
    h.wire.down = True
    hits, (note,) = find(h, "bees", key="right")
    assert (len(hits), "does not answer" in note) == (1, True)


@pytest.mark.parametrize("config", [REDACTS, {"store_document_text": False}])
@pytest.mark.parametrize("when", ["before the write", "afterwards, around the gate"])
def test_text_that_a_bank_protects_is_neither_found_nor_previewed(h, config, when):
    h.hindsight.configs["b"] = config if when == "before the write" else {}
    h.replace("d", "a secret")
    h.hindsight.configs["b"] = {} if when == "before the write" else config
    h.run(40)
    assert find(h, "secret") == ([], ["Queued text that a bank may redact, or does not keep, was not searched."])
    assert writes(h, "d", "preview") == [[None]]


def test_the_search_needs_the_token_and_a_word(h):
    assert h.ask("POST", "/admin/find", {"q": "bees"}).status == 401
    assert "give a word" in str(h.ask("POST", "/admin/find", {"q": " "}, {"Authorization": f"Bearer {TOKEN}"}).body)
