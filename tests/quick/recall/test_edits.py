"""Which facts a replace removes."""

import json

import pytest

from hsgate.recall import edits
from hsgate.recall.frequencies import Frequencies

NOTE = "Alice keeps bees on the roof. The door code is 4711.\nThe door is red."
FACTS = [
    "Alice keeps bees | When: 2026",
    "The door's code is 4711",
    "The front door is red",
    "The red door opens to 4711",
]
BEES, CODE, RED, BOTH = FACTS


def conversation(*texts, **options):
    return json.dumps([{"role": "user", "content": text} for text in texts], **options)


@pytest.mark.parametrize(
    ("stored", "new", "gone"),
    [
        (NOTE, NOTE, []),
        (NOTE, NOTE + " And more.", []),
        (NOTE, "First. " + NOTE.replace("roof.", "roof of the shed.").replace("4711.", "4711. Really."), []),
        (NOTE, NOTE.replace(" ", "\n"), []),
        (NOTE, "The door is red. The door code is 4711. Alice keeps bees on the roof.", []),
        (NOTE, NOTE.replace(" The door code is 4711.", ""), [CODE, BOTH]),
        (NOTE, NOTE.replace("4711", "9999"), [CODE, BOTH]),
        (NOTE, NOTE.replace("keeps", "no longer keeps"), [BEES]),
        (NOTE, "Nothing of it is left.", FACTS),
        (conversation(NOTE, "Hi"), conversation(NOTE, "Hi", "More", indent=1), []),
        (conversation(NOTE, "Hi"), conversation("Hi", "More"), FACTS),
        (NOTE + " The key is [REDACTED:aws_access_key] now.", NOTE + " The key is AKIA1 now.", []),
    ],
)
def test_a_fact_goes_with_the_text_that_it_came_from(stored, new, gone):
    removal = edits.compare(stored, new)
    assert [fact for fact in FACTS if removal and removal.takes(fact, Frequencies)] == gone


def test_a_number_that_grows_a_digit_is_another_number():
    assert edits.compare("The door code is 4711", "The door code is 47119").takes(CODE, Frequencies)
