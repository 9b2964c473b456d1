"""Finding a write by its words: in the queue, and among Hindsight's facts. The gate itself keeps no delivered text."""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from sqlite3 import Connection, Row

from hsgate import prose
from hsgate.core import Component
from hsgate.hindsight.bank_settings import Protections
from hsgate.hindsight.banks import Banks
from hsgate.hindsight.client import Hindsight, KeyRefused
from hsgate.hindsight.http import Unavailable, UpstreamError
from hsgate.queue import lifecycle, rows
from hsgate.queue.model import Caller, Json, Scope
from hsgate.recall import queued, transcripts
from hsgate.recall.words import fold
from hsgate.status import writes
from hsgate.times import epoch

_MOST_SEARCHED_BYTES, _LARGEST_PREVIEWED = 64 << 20, 256 << 10
_LINE_CHARACTERS = 160
_SECONDS_FOR_HINDSIGHT = 5
_HAS_TEXT = rows.in_state((lifecycle.LIVE | lifecycle.SET_ASIDE) - lifecycle.DELETED)
ProtectionsOf = Callable[[Row], Protections | None]


def line_with(lines: Sequence[str], words: Sequence[str]) -> str | None:
    """The part of a text that has most of the words. None unless the text has them all."""
    folded = [fold(line) for line in lines]
    if not lines or not all(any(word in line for line in folded) for word in words):
        return None
    best = max(range(len(lines)), key=lambda number: sum(word in folded[number] for word in words))
    first = min((at for word in words if (at := folded[best].find(word)) >= 0), default=0)
    line, start = lines[best], max(first - _LINE_CHARACTERS // 4, 0) * (len(lines[best]) > _LINE_CHARACTERS)
    return "…" * bool(start) + line[start : start + _LINE_CHARACTERS] + "…" * (len(line) > start + _LINE_CHARACTERS)


@dataclass(kw_only=True, eq=False)
class WriteFinder(Component):
    """Serves `hsgate find`, the page's search, and its previews."""

    hindsight: Hindsight
    banks: Banks

    async def find(self, text: str, bank: str | None, caller: Caller, limit: int) -> Json:
        words, zone = fold(text).split(), self.settings().zone
        for each, name in await self.database.scan(_writers, Scope(bank)):
            await self.banks.refresh(each, name)  # Its protections may have changed around the gate.
        found, notes = await self.database.scan(_in_the_queue, Scope(bank), words, self._protections_of, limit)
        hits = [writes.in_words(each, zone) | {"at": each["accepted_at"]} for each in found]
        try:
            async for fact in self._in_hindsight(text, bank, caller, notes):
                hits += [fact | {"line": line}] if (line := line_with(fact["line"].splitlines(), words)) else []
        except KeyRefused:
            notes.append("Delivered text was not searched, since Hindsight needs a key that may read it.")
        except (Unavailable, UpstreamError):
            notes.append("Delivered text was not all searched, since Hindsight has failed or does not answer.")
        hits.sort(key=lambda hit: (hit["state"] != "delivered", hit["at"] or 0), reverse=True)
        notes += [f"Only the first {limit} hits are shown."] * (len(hits) > limit)
        shown = [hit | {"when": prose.moment(hit["at"], zone) if hit["at"] else "no date"} for hit in hits[:limit]]
        return {"items": shown, "notes": notes, "needs_key": bool(self.hindsight.keys.needed)}

    async def previews(self, seqs: Sequence[int]) -> dict[int, str | None]:
        """The first line of each of those writes that is still queued, and is not large."""

        def read(db: Connection) -> dict[int, str | None]:
            found = rows.numbered(db, seqs, f"{_HAS_TEXT} AND size <= {_LARGEST_PREVIEWED}")
            return {row["seq"]: line_with(_lines(db, row, self._protections_of(row))[:1], []) for row in found}

        return await self.database.scan(read)

    def _protections_of(self, write: Row) -> Protections | None:
        """The bank's protections as last seen, or else as they were when the write came. None if neither is known."""
        seen = self.banks.last_protections(write["caller"], write["bank"])
        known = write["protections"] if seen is None else seen
        return None if known is None else Protections.of_write(known)

    async def _in_hindsight(self, text: str, bank: str | None, caller: Caller, notes: list[str]) -> AsyncIterator[Json]:
        """The facts that hold the longest of the words. The banks that had the latest deliveries are asked first."""
        deadline, longest = self.clock.seconds() + _SECONDS_FOR_HINDSIGHT, max(text.split(), key=len)
        names = [bank] if bank else await self.hindsight.bank_names(caller, _SECONDS_FOR_HINDSIGHT)
        names = names if bank else list(dict.fromkeys([*await self.database.scan(_latest_banks), *names]))
        for number, name in enumerate(names):
            if self.clock.seconds() > deadline:
                notes.append(f"{prose.count(len(names) - number, 'bank')} could not be searched in time. Name one.")
                return
            facts, has_more = await self.hindsight.facts_with(caller, name, longest, _SECONDS_FOR_HINDSIGHT)
            notes += [f"In {name}, only the newest {len(facts)} facts with “{longest}” were searched."] * has_more
            for fact in (each for each in facts if each.get("fact_type") != "observation"):
                at = epoch(fact["mentioned_at"]) if fact.get("mentioned_at") else None
                place = {"bank": name, "document": fact.get("document_id"), "write": None, "at": at}
                yield place | {"line": fact["text"], "state": "delivered", "fate": "Hindsight has it as a fact."}


def _writers(db: Connection, scope: Scope) -> list[tuple[Caller, str]]:
    inside, names = rows.within(scope)
    found = db.execute(f"SELECT DISTINCT bank, caller FROM counters WHERE {inside} LIMIT 50", names).fetchall()
    return [(caller, bank) for bank, name in found if (caller := rows.credentials(db, bank, name))]


def _latest_banks(db: Connection) -> list[str]:
    return [bank for (bank,) in db.execute("SELECT bank FROM fates GROUP BY bank ORDER BY max(seq) DESC")]


def _in_the_queue(
    db: Connection, scope: Scope, words: Sequence[str], protections_of: ProtectionsOf, limit: int
) -> tuple[list[Json], list[str]]:
    """The newest writes that hold all the words, and notes on what was not searched."""
    inside, names = rows.within(scope)
    hits, notes, room = list[Json](), set[str](), _MOST_SEARCHED_BYTES
    query = f"SELECT * FROM writes NOT INDEXED WHERE {inside} AND {_HAS_TEXT} ORDER BY seq DESC"
    with closing(db.execute(query, names)) as found:
        for row in found:
            if room <= 0:
                notes.add(f"Only the newest {prose.size(_MOST_SEARCHED_BYTES)} of the queue were searched.")
            if room <= 0 or len(hits) > limit:
                break
            room, protections = room - row["size"], protections_of(row)
            if not all(
                each and each.of_bank.shows_text for each in (protections, Protections.of_write(row["protections"]))
            ):
                notes.add("Queued text that a bank may redact, or does not keep, was not searched.")
            if line := line_with(_lines(db, row, protections, words), words):
                hits.append(writes.queued(db, row) | {"line": line})
    return hits, sorted(notes)


def _lines(db: Connection, write: Row, protections: Protections | None, words: Sequence[str] = ()) -> list[str]:
    """The lines of a write's items that may be shown. Reading a transcript is slow, so a text must have the words."""
    if protections is None:
        return []
    texts = [
        text for item, text in queued.texts(db, [write["seq"]]) if protections.for_strategy(item.strategy).shows_text
    ]
    whole = fold("\n".join(texts))
    if "\\u" not in whole and not all(word in whole for word in words):
        return []
    parts = (part for text in texts for part in transcripts.parts_of(text, _MOST_SEARCHED_BYTES))
    turns = (turn for part in parts for turn in transcripts.whole_turns(part))
    return [f"{label}: {line}" if label else line for label, text, _ in turns for line in text.splitlines()]
