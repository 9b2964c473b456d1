"""What the admin API asks before an action, and says after it."""

from collections.abc import Sequence

from hsgate import prose
from hsgate.queue.model import Json


def drop_question(chosen: Json, *, write: int | None, waiting: bool) -> str:
    if not chosen["writes"]:
        return "There is nothing to drop."
    what = f"write {write}" if write else prose.count(chosen["writes"], "write" if waiting else "set-aside write")
    where = ", ".join(prose.place(bank, [document]) for bank, document in chosen["first_documents"])
    if chosen["documents"] > len(chosen["first_documents"]):
        banks = chosen["bank"] if chosen["banks"] == 1 else prose.count(chosen["banks"], "bank")
        where = f"{prose.count(chosen['documents'], 'document')} in {banks}, beginning with {where}"
    said = ["The gate holds the only copy."]
    if chosen["superseded"]:
        said.append(f"This also drops {prose.count(chosen['superseded'], 'earlier write')} that later ones replaced.")
    if chosen["revives"]:
        said.append("The version before it will be sent in its place.")
    if chosen["later"]:
        said.append(f"{prose.count(chosen['later'], 'later append')} will still be sent.")
    return " ".join([*said, f"Drop {what} ({prose.size(chosen['bytes'])}) to {where}?"])


def done(
    verb: str, why_left: str, *, changed: int, left: int, moved_on: int, superseded: int, out_of_order: int
) -> str:
    """What a retry or a drop has done. `dead_letters.Done` explains the counts."""
    parts = []
    if changed or not (left or moved_on or superseded):
        parts.append(f"{verb}: {prose.count(changed, 'write')}.")
    if out_of_order:
        parts.append(
            f"{prose.count(out_of_order, 'append')} will go to the end of the document, out of order: "
            "after later text that has been delivered meanwhile."
        )
    if superseded:
        parts.append(
            f"{prose.count(superseded, 'write')} will not be sent, because a newer replace of the same document "
            f"is queued. {prose.verb(superseded, 'It goes', 'They go')} only if that replace fails."
        )
    if left:
        parts.append(f"{prose.count(left, 'write')} {prose.verb(left, 'was', 'were')} left, because {why_left}.")
    if moved_on:
        parts.append(
            f"{prose.count(moved_on, 'write')} had been sent, retried, replaced or removed since you were asked, and "
            f"{prose.verb(moved_on, 'was', 'were')} not touched."
        )
    return " ".join(parts)


def released(done: Sequence[Json], asked_for: int) -> str:
    """What a release has done. Work that was left for the same reason shares a sentence."""
    by_outcome: dict[tuple[str, str | None], list[str]] = {}
    for work in done:
        by_outcome.setdefault((work["outcome"], work["left"]), []).append(f"the {work['text']}")
    said = []
    for (outcome, why_left), names in by_outcome.items():
        verb = "Left" if why_left else "Released" if outcome == "released" else "Hindsight has meanwhile finished"
        said.append(f"{verb} {'; '.join(names)}. {why_left or ''}".strip())
    if gone := asked_for - len(done):
        said.append(f"{prose.count(gone, 'piece')} of work {prose.verb(gone, 'is', 'are')} no longer stuck.")
    return " ".join(said) or "Nothing is stuck."
