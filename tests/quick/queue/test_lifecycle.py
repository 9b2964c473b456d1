"""The states of a write and of an operation."""

from hsgate.queue import lifecycle
from hsgate.queue.lifecycle import Change, WriteState


def test_every_state_of_a_write_is_reached_and_none_in_flight_ends_unless_its_operation_has():
    reached, edge = set(), {WriteState.WAITING}
    while edge:
        reached |= edge
        edge = {target for state in edge for target in lifecycle.TRANSITIONS.get(state, {}).values()} - reached
    assert reached == set(WriteState) == set(lifecycle.NAMES)
    for state in lifecycle.IN_OPERATION & lifecycle.LIVE:
        leaving = {c for c, target in lifecycle.TRANSITIONS[state].items() if target not in lifecycle.IN_OPERATION}
        assert leaving <= {Change.DELIVER, Change.WITHDRAW, Change.GIVE_UP}
