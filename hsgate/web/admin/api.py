"""The JSON API that the command line and the page are clients of."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from importlib.resources import files
from typing import Self, TypeVar

from cachetools import LRUCache
from pydantic import BaseModel, Field, ValidationError, model_validator
from pydantic_core import from_json
from twisted.web.http_headers import Headers

from hsgate import prose
from hsgate.bank.gaps import Gaps
from hsgate.config.loading import ConfigError
from hsgate.config.settings import NEEDS_RESTART, PositiveSeconds, Section, Settings
from hsgate.core import Component
from hsgate.drain.consolidation import Consolidations
from hsgate.drain.loop import Drain
from hsgate.drain.restores import Restores
from hsgate.drain.stuck import Stuck
from hsgate.errors import GateError, StoreUnavailable
from hsgate.gpu.usage import ModelUsage
from hsgate.hindsight.backoff import Backoff
from hsgate.hindsight.http import Reply, UpstreamError
from hsgate.hindsight.keys import Keys
from hsgate.hindsight.monitor import Monitor
from hsgate.queue import dead_letters, rows
from hsgate.queue.dead_letters import Done, Selection
from hsgate.queue.model import Caller, Flush, Json, Scope
from hsgate.schedule import backlog
from hsgate.schedule.controls import Controls
from hsgate.status import report
from hsgate.status.lists import Lists
from hsgate.status.records import ChartSpan
from hsgate.status.search import WriteFinder
from hsgate.status.snapshot import Snapshots
from hsgate.telemetry import logs
from hsgate.web.admin import sentences
from hsgate.web.admin.access import Access, require
from hsgate.web.admin.endpoints import endpoint, json_app
from hsgate.web.exchange import json_reply, query_of
from hsgate.web.server import GateRequest

M = TypeVar("M", bound=BaseModel)
_LARGEST_ROW_ID = 2**63 - 1
_MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
_STATIC = files("hsgate.web.admin") / "static"
_SCRIPTS_AND_STYLES = [file.name for file in _STATIC.iterdir() if file.name.endswith((".js", ".css"))]
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; frame-ancestors 'none'"
)


class Scoped(Section):
    bank: str | None = None
    document: str | None = None

    @model_validator(mode="after")
    def _a_document_is_in_a_bank(self) -> Self:
        if self.document is not None and self.bank is None:
            raise ValueError("a document needs its bank")
        return self

    @property
    def scope(self) -> Scope:
        return Scope(self.bank, self.document)


class PageQuery(Scoped):
    after: int = Field(default=0, ge=0, le=_LARGEST_ROW_ID)
    limit: int = Field(default=50, ge=1, le=1000)
    set_aside: bool = False
    ended: bool = False
    """Whether to list superseded writes too, and those that have left the queue."""
    newest: bool = False
    content: bool = False
    preview: bool = False
    q: str = ""


class BankPageQuery(Section):
    after: str = ""
    limit: int = Field(default=50, ge=1, le=1000)
    q: str = ""


class HistoryQuery(Section):
    span: ChartSpan = "day"


class Tally(Scoped):
    queued_by: float | None = None
    """What a flush has answered. Only the writes that the flush takes are then counted."""


class Chosen(Scoped):
    write: int | None = Field(default=None, ge=0, le=_LARGEST_ROW_ID)
    up_to: int | None = Field(default=None, ge=0, le=_LARGEST_ROW_ID)


class WithKey(Section):
    key: str | None = Field(default=None, repr=False)

    @model_validator(mode="after")
    def _has_a_plain_key(self) -> Self:
        if self.key is not None and not (self.key and self.key.isascii() and self.key.isprintable()):
            raise ValueError("a key has only plain ASCII characters, and at least one")
        return self


class Find(WithKey):
    q: str = Field(max_length=500, repr=False)
    bank: str | None = None
    limit: int = Field(default=20, ge=1, le=1000)

    @model_validator(mode="after")
    def _has_a_word(self) -> Self:
        if not self.q.split():
            raise ValueError("give a word to look for")
        return self


class Retry(Chosen, WithKey):
    caller: str | None = None
    unprotected: bool = False
    """The operator's word that writes may be stored under their bank's weaker protections."""


class Mend(WithKey):
    bank: str = Field(min_length=1)
    document: str = Field(min_length=1)
    dry_run: bool = False


class Drop(Chosen):
    waiting: bool = False
    """Whether to drop writes that are not set aside too."""
    all: bool = False
    dry_run: bool = False
    question: str | None = None
    """The id that a dry run gave. Only the writes that it covered are dropped, and only if they are as they were."""

    @model_validator(mode="after")
    def _says_what(self) -> Self:
        if self.bank is None and self.write is None and not self.all:
            raise ValueError("name a bank or a write, or say all")
        return self


class ReleaseArguments(Scoped):
    ids: list[str] | None = None
    """The work that the operator has seen, as status names it."""
    dry_run: bool = False
    workers_restarted: bool = False
    """The operator's word that no worker which had the work is still running."""


class Pause(Section):
    seconds: PositiveSeconds | None = None


@dataclass(kw_only=True, eq=False)
class Admin(Component):
    """The Klein routes under `/admin`. `Router` hands it those requests."""

    controls: Controls
    drain: Drain
    snapshots: Snapshots
    lists: Lists
    search: WriteFinder
    stuck: Stuck
    monitor: Monitor
    backoff: Backoff
    consolidations: Consolidations
    restores: Restores
    gaps: Gaps
    keys: Keys
    usage: ModelUsage
    read_settings: Callable[[], Settings]
    """Reads the config again, as a reload would."""
    token: str
    _questions: LRUCache[str, dict[int, str]] = field(default_factory=lambda: LRUCache(8))
    """For each of the last dry runs of a drop, the state of each write that it covered."""

    app = json_app()

    @app.route("/admin", methods=["GET"])
    @endpoint
    async def _to_the_page(self, request: GateRequest) -> Reply:
        return Reply(308, b"", Headers({"location": ["admin/"]}))

    @app.route("/admin/", methods=["GET"])
    @app.route(f"/admin/<any({', '.join(_SCRIPTS_AND_STYLES)}):name>", methods=["GET"])
    @endpoint
    async def _page(self, request: GateRequest, name: str = "index.html") -> Reply:
        """Serve the page's files, which hold no data. Its script asks the routes below, with the token."""
        file = _STATIC / name
        media_type = f"{_MEDIA_TYPES[name.rpartition('.')[2]]}; charset=utf-8"
        return Reply(
            200, file.read_bytes(), Headers({"content-type": [media_type], "content-security-policy": [_POLICY]})
        )

    @app.route("/admin/status", methods=["GET"])
    @endpoint
    async def _status(self, request: GateRequest) -> Reply:
        access = self._require(request, Access.TRUSTED)
        await self.monitor.observe_briefly()
        snapshot = await self.snapshots.take()
        return json_reply(report.report(snapshot, with_names=access is Access.TOKEN))

    @app.route("/admin/setup", methods=["GET"])
    @endpoint
    async def _setup(self, request: GateRequest) -> Reply:
        self._require(request, Access.TOKEN)
        changed: list[str] = []
        with suppress(ConfigError):  # `hsgate check` reads the file too, and says what is wrong with it.
            changed = self.settings().differences(self.read_settings())
        return json_reply(
            {
                "seen": {kind: self.clock.to_wall(at) for kind, at in self.usage.clients.seen.items()},
                "timeout": self.usage.clients.timeout,
                "extraction": asdict(self.usage.extraction) if self.usage.extraction else None,
                "needs_restart": [key for key in changed if key in NEEDS_RESTART],
                "needs_reload": [key for key in changed if key not in NEEDS_RESTART],
            }
        )

    @app.route("/admin/tally", methods=["GET"])
    @endpoint
    async def _tally(self, request: GateRequest) -> Reply:
        self._require(request, Access.TOKEN)
        asked = _arguments(request, Tally)
        scope = asked.scope
        is_flushing = any(flush.scope == scope for flush in self.controls.flushes)
        more = {"flushing": is_flushing, "consolidations": await self.consolidations.owed_in(scope)}
        if asked.queued_by is not None:
            flush = Flush(scope.bank, scope.document, asked.queued_by)
            more["writes"] = await self.database.scan(backlog.count_flushed, flush)
        return json_reply(await self.database.read(rows.tally, scope) | more)

    @app.route("/admin/documents", methods=["GET"])
    @endpoint
    async def _documents(self, request: GateRequest) -> Reply:
        self._require(request, Access.TOKEN)
        page = _arguments(request, PageQuery)
        return _paged(await self.lists.documents(page.scope, page.after, page.limit + 1, page.q), page.limit)

    @app.route("/admin/banks", methods=["GET"])
    @endpoint
    async def _banks(self, request: GateRequest) -> Reply:
        self._require(request, Access.TOKEN)
        page = _arguments(request, BankPageQuery)
        return _paged(await self.lists.banks(page.after, page.limit + 1, page.q), page.limit)

    @app.route("/admin/history", methods=["GET"])
    @endpoint
    async def _history(self, request: GateRequest) -> Reply:
        has_token = self._require(request, Access.TRUSTED) is Access.TOKEN
        return json_reply(await self.lists.record(_arguments(request, HistoryQuery).span, with_errors=has_token))

    @app.route("/admin/writes", methods=["GET"])
    @endpoint
    async def _writes(self, request: GateRequest) -> Reply:
        self._require(request, Access.TOKEN)
        page = _arguments(request, PageQuery)
        options = page.model_dump(include={"set_aside", "ended", "newest", "content", "preview"})
        return _paged(await self.lists.writes(page.scope, page.after, page.limit + 1, page.q, **options), page.limit)

    @app.route("/admin/find", methods=["POST"])
    @endpoint
    async def _find(self, request: GateRequest) -> Reply:
        """It is a POST so that neither the words nor the key is in an address, which a reverse proxy would log."""
        self._require(request, Access.TOKEN)
        asked = _arguments(request, Find)
        return json_reply(await self.search.find(asked.q, asked.bank, self._caller_with(asked.key), asked.limit))

    @app.route("/admin/callers", methods=["GET"])
    @endpoint
    async def _callers(self, request: GateRequest) -> Reply:
        self._require(request, Access.TOKEN)
        chosen = _arguments(request, Chosen)
        return json_reply(
            {"items": await self.database.scan(dead_letters.callers, Selection(chosen.scope, chosen.write))}
        )

    @app.route("/admin/flush", methods=["POST"])
    @endpoint
    async def _flush(self, request: GateRequest) -> Reply:
        await self._require_control(request)
        scope = _arguments(request, Scoped).scope
        if scope.bank is not None:
            self._require(request, Access.TOKEN)
        await self.monitor.observe_briefly()
        obstacle = await self.lists.why_flush_cannot_send(scope)
        flush = await self.controls.flush(scope)  # Even so, it frees Hindsight's own work in the model proxy.
        self.backoff.clear()
        self.drain.wake()
        text = obstacle or ("The flush has started." if scope.bank is None else "It goes next.")
        return json_reply({"flushing": True, "sends": obstacle is None, "queued_by": flush.queued_by, "text": text})

    @app.route("/admin/pause", methods=["POST"])
    @endpoint
    async def _pause(self, request: GateRequest) -> Reply:
        await self._require_control(request)
        seconds = _arguments(request, Pause).seconds
        was_flushing = bool(self.controls.flushes)
        await self.controls.pause(seconds)
        self.drain.wake()
        until = self.clock.to_wall(self.controls.paused_until) if seconds else None
        text = f"Paused until {prose.moment(until, self.settings().zone)}." if until else "Paused."
        if was_flushing:
            text += " That has ended the flush."
        return json_reply({"paused": True, "until": until, "text": text})

    @app.route("/admin/resume", methods=["POST"])
    @endpoint
    async def _resume(self, request: GateRequest) -> Reply:
        await self._require_control(request)
        await self.controls.resume()
        self.drain.wake()
        return json_reply({"paused": False, "text": "Resumed."})

    @app.route("/admin/retry", methods=["POST"])
    @endpoint
    async def _retry(self, request: GateRequest) -> Reply:
        self._require(request, Access.TOKEN)
        retry, done = _arguments(request, Retry), Done()
        chosen = Selection(retry.scope, retry.write, retry.caller, up_to=retry.up_to)
        if retry.key and len(await self.database.scan(dead_letters.callers, chosen)) > 1:
            raise GateError(
                409, "These writes were made with several keys. Name one `caller`; /admin/callers lists them."
            )
        for batch in await self.database.scan(dead_letters.select, chosen):
            done += await self.restores.retry(batch, retry.key, unprotected=retry.unprotected)
        logs.info("retried", writes=done.changed, left=done.left)
        self.drain.wake()
        why_left = "newer content would be overwritten, or a delete might be undone. Each write's error says which"
        return await self._done(done, "Queued again", why_left)

    @app.route("/admin/mend", methods=["POST"])
    @endpoint
    async def _mend(self, request: GateRequest) -> Reply:
        self._require(request, Access.TOKEN)
        mend = _arguments(request, Mend)
        caller = self._caller_with(mend.key)
        try:
            finding = await self.gaps.examine(caller, mend.bank, mend.document, mend=not mend.dry_run)
        except UpstreamError as error:  # Its own status would pass for a verdict on the admin token.
            raise GateError(502, f"Hindsight does not show the document: HTTP {error.reply.status}.") from None
        return json_reply({"finding": finding})

    @app.route("/admin/drop", methods=["POST"])
    @endpoint
    async def _drop(self, request: GateRequest) -> Reply:
        self._require(request, Access.TOKEN)
        drop, done = _arguments(request, Drop), Done()
        chosen = Selection(drop.scope, drop.write, waiting_too=drop.waiting, up_to=drop.up_to)
        if drop.dry_run:
            return await self._ask_about_dropping(drop, chosen)
        if drop.question is None:
            seen, groups = None, await self.database.scan(dead_letters.select, chosen)
        elif (seen := self._questions.pop(drop.question, None)) is None:
            raise GateError(409, "That question is out of date, so nothing was dropped. Ask again.")
        else:
            groups = await self.database.scan(dead_letters.in_groups, list(seen))
        for group in groups:
            try:
                part, dropped = await self.database.write(dead_letters.drop, group, self.clock.wall(), seen)
            except StoreUnavailable:
                if not done.changed:
                    raise
                return await self._done(done + Done(left=len(group)), "Dropped", "the disk has failed")
            done += part
            await self.restores.note_removed_writes(dropped)
        logs.warn("dropped", writes=done.changed, left=done.left)
        self.drain.wake()
        return await self._done(done, "Dropped", "Hindsight may be working on that")

    async def _ask_about_dropping(self, drop: Drop, chosen: Selection) -> Reply:
        totals, states = await self.database.scan(
            lambda db: (dead_letters.totals(db, chosen), dead_letters.states(db, chosen))
        )
        self._questions[question := self.new_id()] = states
        text = sentences.drop_question(totals, write=drop.write, waiting=drop.waiting)
        return json_reply({"writes": totals["writes"], "up_to": totals["up_to"], "question": question, "text": text})

    @app.route("/admin/release", methods=["POST"])
    @endpoint
    async def _release(self, request: GateRequest) -> Reply:
        self._require(request, Access.TOKEN)
        release = _arguments(request, ReleaseArguments)
        found = await self.stuck.find(release.scope, release.ids)
        if release.dry_run:
            return json_reply({"items": found})
        done = await self.stuck.release(found, workers_restarted=release.workers_restarted)
        self.backoff.skip()
        self.drain.wake()
        left, text = sum(bool(work["left"]) for work in done), sentences.released(done, len(release.ids or found))
        return json_reply({"items": done, "changed": len(done) - left, "left": left, "text": text})

    def _caller_with(self, key: str | None) -> Caller:
        headers = Caller.of([]).with_key(key).headers if key else ()
        return self.keys.caller_with(headers, has_identity_headers=bool(self.settings().identity_headers))

    async def _done(self, done: Done, verb: str, why_left: str) -> Reply:
        set_aside = (await self.database.read(rows.tally, Scope()))["set_aside"]
        text = sentences.done(verb, why_left, **asdict(done))
        return json_reply(asdict(done) | {"set_aside": set_aside, "text": text})

    async def _require_control(self, request: GateRequest) -> None:
        """Require the token if Hindsight needs a key, so that the gate is no more open than the server behind it."""
        if self._require(request, Access.TRUSTED) is not Access.TOKEN and await self.monitor.needs_key():
            self._require(request, Access.TOKEN)

    def _require(self, request: GateRequest, needed: Access) -> Access:
        return require(request, needed, self.token, self.settings().admin.trusted_networks)


def _arguments(request: GateRequest, model: type[M]) -> M:
    """A request's arguments, from its query and its JSON body."""
    try:
        body = from_json(request.content.read() or b"{}")
        return model.model_validate(dict(query_of(request)) | body)
    except ValidationError as error:
        problem = error.errors()[0]
        detail = ": ".join([*map(str, problem["loc"]), problem["msg"].removeprefix("Value error, ")])
        raise GateError(422, detail) from None
    except (ValueError, TypeError):
        raise GateError(422, "The body must be a JSON object.") from None


def _paged(found: list[Json], limit: int) -> Reply:
    return json_reply({"items": found[:limit], "next": found[limit - 1]["cursor"] if len(found) > limit else None})
