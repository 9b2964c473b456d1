"""The states of a write and of an operation."""

import pytest

from hsgate.queue import lifecycle, rows
from hsgate.queue.lifecycle import Change, OperationState, WriteState


def test_every_state_of_a_write_is_reached_and_none_in_flight_ends_unless_its_operation_has():
    reached, edge = set(), {WriteState.WAITING}
    while edge:
        reached |= edge
        edge = {target for state in edge for target in lifecycle.TRANSITIONS.get(state, {}).values()} - reached
    assert reached == set(WriteState) == set(lifecycle.NAMES)
    for state in lifecycle.IN_OPERATION & lifecycle.LIVE:
        leaving = {c for c, target in lifecycle.TRANSITIONS[state].items() if target not in lifecycle.IN_OPERATION}
        assert leaving <= {Change.DELIVER, Change.REQUEUE, Change.SET_ASIDE}


def test_every_state_of_an_operation_is_reached_and_can_end():
    reached, edge = set(), {OperationState.PREPARED}
    while edge:
        reached |= edge
        edge = {target for state in edge for target in lifecycle.TRANSITIONS.get(state, {}).values()} - reached
    assert reached == set(OperationState)
    assert {state for state in reached if not lifecycle.allows(state, Change.END)} == {OperationState.ENDED}


def test_an_illegal_transition_raises_and_changes_nothing(h):
    h.hindsight.delay = 100
    h.replace("d", "text")
    h.admin("flush")
    h.run(5)
    (name, state), query = (
        h.disk.db.execute("SELECT id, state FROM operations").fetchone(),
        "SELECT state FROM operations",
    )
    with pytest.raises(lifecycle.IllegalTransition):
        rows.move_operation(h.disk.db, name, Change.RESEND)
    assert h.disk.db.execute(query).fetchone()[0] == state == "accepted"
