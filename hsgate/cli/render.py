"""The API's answers as text for a terminal."""

import json
from collections.abc import Iterator, Sequence
from datetime import datetime

from hsgate.core.text import printable
from hsgate.core.writes import Json


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def duration(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= length:
            return f"{round(seconds / length, 1):g} {unit}"
    return f"{seconds:.0f} s"


def size(number: float) -> str:
    for unit, length in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if number >= length:
            return f"{number / length:.1f} {unit}"
    return f"{number:.0f} B"


def moment(at: float) -> str:
    return datetime.fromtimestamp(at).astimezone().strftime("%a %d %b %H:%M:%S %Z")


def status(report: Json) -> Iterator[str]:
    now, counts, savings, running = report["now"], report["counts"], report["savings"], report["running"]
    until = f" Until {moment(report['until'])} (in {duration(report['until'] - now)})." if report["until"] else ""
    yield f"State       {report['state']}{', flushing' if report['flushing'] else ''}. {report['explanation']}{until}"
    queued = f"{count(counts['writes'], 'write')} to {count(counts['documents'], 'document')}"
    yield f"Queue       {queued}, {size(counts['bytes'])}"
    if report["oldest_write_at"]:
        yield f"Oldest      {moment(report['oldest_write_at'])} ({duration(now - report['oldest_write_at'])} ago)"
    if counts["set_aside"]:
        yield f"Set aside   {count(counts['set_aside'], 'write')}; see `hsgate list --set-aside`"
    if counts["consolidations"]:
        yield f"Owed        {count(counts['consolidations'], 'consolidation')}"
    if running:
        where = printable("/".join(filter(None, (running["bank"], running["document"]))))
        yield f"Running     {running['kind'].replace('_', '-')} of {where}, for {duration(now - running['since'])}"
    window = "open now" if report["in_window"] else moment(report["next_window"]) if report["next_window"] else "none"
    yield f"Window      {window}{_fit(report) if counts['documents'] else ''}"
    yield f"Hindsight   {'answers' if report['hindsight_reachable'] else 'does not answer'}"
    yield from signals(report)
    for work in report["stuck"]:
        yield f"Stuck       {stuck(work)}; see `hsgate release`"
    if empty := report["no_facts"]["latest"]:
        names = ", ".join(printable(f"{each['bank']}/{each['document']}") for each in empty[:3])
        yield f"No facts    {count(report['no_facts']['count'], 'document')} gave none, most lately {names}"
    if report["searchable"]["exceeded"]:
        yield f"Recall      searches only the newest {size(report['searchable']['limit_bytes'])} of the queued text"
    for traffic in report["unpaced"]:
        yield f"Unpaced     {count(traffic['requests'], 'request')}. {traffic['explanation']}"
    yield (
        f"Savings     {count(savings['writes'], 'write')} went as {count(savings['operations'], 'operation')}; "
        f"{size(savings['bytes_accepted'])} accepted, {size(savings['bytes_submitted'])} submitted"
    )


def signals(report: Json) -> Iterator[str]:
    return (f"Signal      {printable(each['text'])}" for each in (*report["probes"], *report["window_signals"]))


def stuck(work: Json) -> str:
    first, *more = work["documents"] or [None]
    where = printable("/".join(filter(None, (work["bank"], first)))) + (f" and {len(more)} more" if more else "")
    return f"{work['kind'].replace('_', ' ')} of {where}, since {moment(work['since'])}"


def documents(items: Sequence[Json]) -> Iterator[str]:
    def state(item: Json) -> str:
        waiting = (item["reason"] or "due").replace("_", " ")
        return f"submitted, {waiting}" if item["operation"] else waiting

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
        ("WRITE", "BANK", "DOCUMENT", "MODE", "SIZE", "ACCEPTED", "STATE", "ATTEMPTS"),
        [
            (
                i["write"],
                i["bank"],
                i["document"],
                i["mode"],
                size(i["bytes"]),
                moment(i["accepted_at"]),
                i["state"].replace("_", " "),
                i["attempts"],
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


def callers(items: Sequence[Json]) -> Iterator[str]:
    rows = [(n, i["caller"], i["writes"], moment(i["first_at"]), ", ".join(i["banks"])) for n, i in enumerate(items, 1)]
    return _table(("", "CALLER", "WRITES", "SINCE", "BANKS"), rows)


def _fit(report: Json) -> str:
    if report["estimated_seconds"] is None:
        return "; how long the backlog takes is known after the first operation"
    verdict = {True: ", and fits", False: ", and does not fit", None: ""}[report["fits_next_window"]]
    return f"; the backlog needs about {duration(report['estimated_seconds'])}{verdict}"


def _table(heads: Sequence[str], rows: Sequence[Sequence[object]]) -> Iterator[str]:
    cells = [heads, *([printable(cell) for cell in row] for row in rows)]
    widths = [min(max(len(cell) for cell in column), 48) for column in zip(*cells, strict=True)]
    return ("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in cells)
