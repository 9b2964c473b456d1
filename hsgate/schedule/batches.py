"""A batch is an operation that carries the next runs of several documents of one bank and caller.

Hindsight consolidates once after it, where it would do so after each. It stores each document by itself, so when one
fails, the operation fails and the others are stored all the same, some of them only later.
"""

from collections.abc import Iterable
from dataclasses import replace

from hsgate.queue.model import Kind
from hsgate.schedule import policy
from hsgate.schedule.durations import size_together
from hsgate.schedule.policy import Go, Situation, Trigger, Work

MOST_DOCUMENTS = 128


def fill(first: Go, others: Iterable[Work], situation: Situation) -> Go:
    """A batch of `first` and those of `others` that may go for the same reason, as far as the time allows."""
    work = first.work
    for other in others:
        if not is_short_enough(size_together([work.size, 0]), situation):  # Not even the smallest would fit.
            break
        size = size_together([work.size, other.size])
        larger = replace(work, size=size, others=(*work.others, other.document))
        if not is_short_enough(size, situation) or (
            first.trigger is Trigger.WINDOW and not policy.ends_in_window(larger, situation)
        ):
            continue
        if policy.decide(other, situation) == Go(other, first.trigger):
            work = larger
    return Go(work, first.trigger)


def is_short_enough(size: int, situation: Situation) -> bool:
    """Whether the batch fits `batch_seconds`. False until an operation has been timed."""
    model, most = policy.duration_model_for(Kind.RETAIN, situation), situation.drain.batch_seconds
    return bool(model.weight and most) and max(model.at_most(size), model.at_the_usual_rate(size)) <= most


def next_limit(limit: int, documents: int, *, completed: bool, overloaded: bool, unexplained: int) -> int:
    """The most documents for the next batches, after a batch of `documents`. A success raises the limit by half."""
    if completed:
        return max(limit, min(documents + documents // 2 + 1, MOST_DOCUMENTS))
    if overloaded:
        limit = min(limit, documents // 4)
    if unexplained:  # Halving finds the bad writes among those that were not stored.
        limit = min(limit, unexplained // 2)
    return max(limit, 1)
