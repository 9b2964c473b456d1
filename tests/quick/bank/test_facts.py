"""Which fact takes the place of another when its document is stored again."""

import pytest

from hsgate.bank.facts import successors

ALLERGY = "Alice is allergic to penicillin"


@pytest.mark.parametrize(
    ("after", "expected"),
    [
        ({"old": ALLERGY}, {}),
        ({"new": ALLERGY, "other": "Alice keeps bees"}, {"old": "new"}),
        ({"new": "Tom, Alice's son, is not allergic to penicillin"}, {"old": None}),
        ({"new": ALLERGY, "copy": ALLERGY}, {"old": None}),
        ({}, {"old": None}),
    ],
)
def test_only_one_new_fact_with_the_same_text_is_a_successor(after, expected):
    assert successors({"old": ALLERGY}, after) == expected
