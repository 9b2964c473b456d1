"""`hsgate check --documents`: finding stored documents of which Hindsight has left a part unextracted."""

import sys
from collections.abc import Callable, Iterator
from typing import Any

import click
from twisted.internet.defer import Deferred
from twisted.internet.task import react

from hsgate.bank.gaps import Finding
from hsgate.cli.admin_client import Api
from hsgate.cli.findings import headers_for
from hsgate.config.settings import Settings
from hsgate.hindsight.client import path_of
from hsgate.hindsight.connections import Connector
from hsgate.hindsight.http import HttpClient, Unavailable
from hsgate.hindsight.probe import Probe
from hsgate.prose import count, place, printable, verb
from hsgate.queue.model import Json

_MOST_TOKENS_PER_CHARACTER = 4
_LISTING_SECONDS = 60
_SENTENCES = {
    Finding.GAP: "has text from which no fact is stored.",
    Finding.MENDING: "has text from which no fact is stored. Its repair is queued.",
    Finding.MIXED_TAGS: "has text from which no fact is stored. It is left as it is, since its facts have different "
    "tags, and a repair would give them all the same. Have its client retain it again.",
    Finding.QUEUED: "has queued writes, and was not checked. Check again after they have gone.",
    Finding.NO_TEXT: "was not checked, since Hindsight does not show its text.",
}


def run(settings: Settings, api: Api, key: str, show: Callable[[Json], None], *, mend: bool, quiet: bool) -> None:
    """Shows the report, and exits."""

    async def check(probe: Probe) -> None:
        documents = await _long_documents(probe, key, settings.drain.max_append_tokens // _MOST_TOKENS_PER_CHARACTER)
        with click.progressbar(documents, label="Checking", show_pos=True, file=sys.stderr, hidden=quiet) as bar:
            found = [each | api.post("mend", **each, key=key or None, dry_run=not mend) for each in bar]
        show({"checked": len(found), "documents": [each for each in found if each["finding"] != Finding.WHOLE]})

    def main(reactor: Any) -> Deferred[None]:
        probe = Probe(HttpClient(Connector(reactor).agent(), reactor), settings.hindsight_base_url)
        return Deferred.fromCoroutine(check(probe)).addErrback(_exit_with_message)

    react(main)


def has_gaps_left(report: Json) -> bool:
    return any(each["finding"] in (Finding.GAP, Finding.MIXED_TAGS) for each in report["documents"])


def describe(report: Json) -> Iterator[str]:
    for each in report["documents"]:
        yield f"{printable(place(each['bank'], [each['document']]))} {_SENTENCES[each['finding']]}"
    findings = [each["finding"] for each in report["documents"]]
    whole = report["checked"] - len(findings)
    yield f"Of {count(report['checked'], 'long document')}, {whole:,} {verb(whole, 'is', 'are')} whole."
    if gaps := findings.count(Finding.GAP):
        yield f"To queue {count(gaps, 'repair')}, run `hsgate check --documents --mend`."
    if Finding.MENDING in findings:
        yield "Repairs go as other writes do. To send them now, run `hsgate flush`."


async def _long_documents(probe: Probe, key: str, shortest: int) -> list[Json]:
    """Every document that is long enough to have been sliced."""
    found = []
    for bank in [each["bank_id"] for each in await _all_pages(probe, key, "/v1/default/banks", "banks")]:
        rows = await _all_pages(probe, key, path_of(bank, "documents"), "items")
        names = dict.fromkeys(row["id"] for row in rows if (row.get("text_length") or 0) > shortest)
        found += [{"bank": bank, "document": name} for name in names]
    return found


async def _all_pages(probe: Probe, key: str, path: str, field: str) -> list[Json]:
    rows: list[Json] = []
    while True:
        reply = await probe.get(f"{path}?offset={len(rows)}", headers_for(key), _LISTING_SECONDS)
        if reply.refuses_key:
            raise click.ClickException("Hindsight does not list its documents without a key. Set HINDSIGHT_API_KEY.")
        if not reply.ok:
            raise click.ClickException(f"Hindsight does not list its documents: HTTP {reply.status}.")
        page = reply.json()
        rows += page.get(field, ())
        if not page.get(field) or len(rows) >= page.get("total", 0):
            return rows


def _exit_with_message(failure: Any) -> None:
    """Show an error as click does, which the reactor's loop keeps from reaching it."""
    failure.trap(click.ClickException, Unavailable)
    error = failure.value
    if isinstance(error, Unavailable):
        error = click.ClickException(f"Hindsight does not answer: {error.cause}.")
    error.show()
    sys.exit(error.exit_code)
