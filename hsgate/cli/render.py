"""The API's answers as text for a terminal."""

import json
from collections.abc import Iterator, Sequence

from hsgate.prose import count, moment, place, printable, size
from hsgate.queue.model import Json


def status(report: Json) -> Iterator[str]:
    first, *others = report["problems"] or [report["verdict"]]
    yield f"{first['text']} {first['advice']}".strip()
    lines = [
        *(("Also", f"{each['text']} {each['advice']}") for each in others),
        ("Now", f"A flush is under way. {report['explanation']}" if report["flushing"] else report["explanation"]),
        *((line["label"], line["text"]) for line in report["lines"]),
        *(("Gains", text) for text in report["gains"]),
    ]
    yield from (f"{label:<12}{printable(text)}" for label, text in lines)


def left_by_flush(tally: Json, *, newly_set_aside: int) -> Iterator[str]:
    if writes := tally["writes"] + newly_set_aside:
        yield f"{count(writes, 'write')} did not go; see `hsgate status`."
    for owed in tally["consolidations"]:
        why = "It waits for its client's next request, to have a key." if owed["needs_key"] else "See `hsgate status`."
        yield f"The facts of {printable(owed['bank'])} are not all consolidated. {why}"


def documents(items: Sequence[Json]) -> Iterator[str]:
    def state(item: Json) -> str:
        return f"submitted, {item['state']}" if item["operation"] else str(item["state"])

    return _table(
        ("BANK", "DOCUMENT", "WRITES", "SIZE", "SINCE", "STATE", "ATTEMPTS", "ERROR"),
        [
            (
                i["bank"],
                i["document"],
                i["writes"],
                size(i["bytes"]),
                moment(i["first_at"]),
                state(i),
                i["attempts"],
                (i["error"] or "")[:80],
            )
            for i in items
        ],
    )


def writes(items: Sequence[Json]) -> Iterator[str]:
    lines = _table(
        ("WRITE", "BANK", "DOCUMENT", "MODE", "SIZE", "ACCEPTED", "FATE"),
        [
            (
                i["write"],
                i["bank"],
                i["document"],
                i["mode"],
                size(i["bytes"]),
                moment(i["accepted_at"]),
                i["fate"],
            )
            for i in items
        ],
    )
    yield next(lines)
    for line, item in zip(lines, items, strict=True):
        yield line
        if item["error"]:
            yield f"    {printable(item['error'])}"
        if "content" in item:
            yield f"    {printable(json.dumps(item['content'], ensure_ascii=False))}"


def hits(found: Json) -> Iterator[str]:
    for hit in found["items"]:
        yield printable(
            f"{place(hit['bank'], [hit['document']] if hit['document'] else [])}, {hit['when']}. {hit['fate']}"
        )
        yield f"    {printable(hit['line'])}"
    yield from [] if found["items"] else ["Nothing was found with all of those words."]
    yield from map(printable, found["notes"])


def callers(items: Sequence[Json]) -> Iterator[str]:
    rows = [(n, i["caller"], i["writes"], moment(i["first_at"]), ", ".join(i["banks"])) for n, i in enumerate(items, 1)]
    return _table(("", "CALLER", "WRITES", "SINCE", "BANKS"), rows)


def _table(heads: Sequence[str], rows: Sequence[Sequence[object]]) -> Iterator[str]:
    cells = [heads, *([printable(cell) for cell in row] for row in rows)]
    widths = [min(max(len(cell) for cell in column), 48) for column in zip(*cells, strict=True)]
    return ("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in cells)
