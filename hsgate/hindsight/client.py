"""Hindsight's routes and reply shapes, in one place."""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar
from urllib.parse import quote, urlencode

from pydantic_core import to_json
from twisted.web.iweb import IBodyProducer

from hsgate.core import Component
from hsgate.hindsight.bank_settings import UNREADABLE, BankSettings
from hsgate.hindsight.http import VIA, HttpClient, Reply, ReplyKind, Unavailable, UpstreamError
from hsgate.hindsight.keys import Keys
from hsgate.hindsight.multipart import MultipartBody
from hsgate.hindsight.reports import Report, Status, is_deadlock, read_status
from hsgate.queue.model import Caller, Json, Operation, RemoteDocument
from hsgate.queue.schema import date_of
from hsgate.queue.text import digest
from hsgate.times import epoch

_REPEATS_AFTER_DEADLOCK = 3
_PROBE_CHARACTERS = 2900
_MOST_FACTS = 10_000
_ROWS_PER_PAGE = 1000
_FACTS_SEARCHED = 200
_JSON = ("content-type", "application/json")

T = TypeVar("T")


class KeyRefused(UpstreamError):
    def __init__(self, caller: Caller, reply: Reply) -> None:
        super().__init__(reply)
        self.caller = caller


def path_of(bank: str, *rest: str, query: Sequence[tuple[str, str]] = ()) -> str:
    path = "/".join(quote(part, safe="") for part in (bank, *rest))
    return f"/v1/default/banks/{path}" + (f"?{urlencode(query, quote_via=quote)}" if query else "")


def error_of(reply: Reply) -> str:
    return f"HTTP {reply.status}: {reply.json().get('detail', '')}"


async def despite_deadlock(change: Callable[[], Awaitable[T]]) -> T:
    """Make a change, and repeat it if Hindsight's database rolls it back in favour of an operation or its upkeep."""
    for _ in range(_REPEATS_AFTER_DEADLOCK):
        try:
            return await change()
        except (UpstreamError, Unavailable) as error:
            if not (error.reply and is_deadlock(error.reply.body.decode(errors="replace"))):
                raise
    return await change()


@dataclass(kw_only=True, eq=False)
class Hindsight(Component):
    """The client for Hindsight's REST API. The drain and the overlays make their own requests through it."""

    http: HttpClient
    keys: Keys

    async def call(
        self,
        method: str,
        path: str,
        headers: Iterable[tuple[str, str]] = (),
        body: bytes | IBodyProducer | None = None,
        timeout: float | None = None,
    ) -> Reply:
        """Make any request, and return whatever it is answered."""
        settings = self.settings()
        url, timeout = settings.hindsight_base_url + path, timeout or settings.drain.submit_timeout_seconds
        return await self.http.request(method, url, timeout, [*headers, ("via", VIA)], body)

    async def call_as(
        self,
        caller: Caller,
        method: str,
        path: str,
        body: bytes | IBodyProducer | None = None,
        timeout: float | None = None,
        *headers: tuple[str, str],
    ) -> Reply:
        reply = await self.call(
            method, path, [*caller.headers, *([_JSON] if isinstance(body, bytes) else []), *headers], body, timeout
        )
        self.keys.note(caller, reply.kind)
        return reply

    async def submit(self, operation: Operation, body: bytes, accepted: Status, timeout: float | None = None) -> Report:
        """Send a retain, and report its acceptance or refusal. A 500 may be either side's fault, and is raised."""
        caller, trace = operation.caller, [("traceparent", operation.traceparent)] if operation.traceparent else []
        path = path_of(operation.bank, "memories")
        reply = await self.call_as(caller, "POST", path, body, timeout, *trace)
        if reply.kind in (ReplyKind.REJECTED, ReplyKind.CONFLICT):
            return Report(Status.REJECTED, error_of(reply))
        self._checked(caller, reply)
        return Report(
            accepted, remote_id=operation.id if accepted is Status.RUNNING else None, submitted_bytes=len(body)
        )

    async def upload(self, operation: Operation, form: MultipartBody, timeout: float) -> Report:
        trace = [("traceparent", operation.traceparent)] if operation.traceparent else []
        path = path_of(operation.bank, "files", "retain")
        reply = await self.call_as(
            operation.caller, "POST", path, form, timeout, ("content-type", form.content_type), *trace
        )
        if reply.kind in (ReplyKind.ABSENT, ReplyKind.REJECTED):
            return Report(Status.REJECTED, error_of(reply))
        (name,) = self._checked(operation.caller, reply).json()["operation_ids"]
        return Report(Status.RUNNING, remote_id=name, submitted_bytes=form.length)

    async def get_operation(self, caller: Caller, bank: str, name: str, timeout: float | None = None) -> Json | None:
        found = await self._get(caller, path_of(bank, "operations", name), timeout)
        return None if found is None or found.get("status") == "not_found" else found

    async def operations_since(self, caller: Caller, bank: str, kind: str, since: str | None) -> list[Json]:
        """The bank's operations of one kind, newest first. With no `since`, only the newest."""
        found: list[Json] = []
        while True:
            query = [("type", kind), ("limit", "100" if since else "1"), ("offset", str(len(found)))]
            page = (await self._get(caller, path_of(bank, "operations", query=query)) or {}).get("operations", [])
            later = [each for each in page if not since or epoch(each["created_at"]) >= epoch(since)]
            found += later
            if len(later) < 100:
                return found

    async def operation(self, caller: Caller, bank: str, operation: str, timeout: float | None = None) -> Report:
        if (found := await self.get_operation(caller, bank, operation, timeout)) is None:
            return Report(Status.MISSING)
        for child in found.get("child_operations") or ():  # Only its own record has its times and its retries.
            child |= await self.get_operation(caller, bank, child["operation_id"], timeout) or {}
        return replace(read_status(found), remote_id=operation)

    async def cancel_operation(self, caller: Caller, bank: str, operation: str) -> bool:
        return await self._change_operation(caller, path_of(bank, "operations", operation))

    async def delete_operation(self, caller: Caller, bank: str, operation: str) -> bool:
        """Delete Hindsight's record of an operation. False if it has not ended."""
        return await self._change_operation(caller, path_of(bank, "operations", operation, "delete"))

    async def _change_operation(self, caller: Caller, path: str) -> bool:
        # A key that may not do this may not retry one either.
        reply = await self._change(caller, "DELETE", path, tolerated=(ReplyKind.FORBIDDEN, ReplyKind.CONFLICT))
        return reply.kind is not ReplyKind.CONFLICT

    async def list_documents(self, caller: Caller, bank: str, query: Sequence[tuple[str, str]]) -> Json | None:
        return await self._get(caller, path_of(bank, "documents", query=query))

    async def get_document(self, caller: Caller, bank: str, document: str) -> Json | None:
        if not (document.endswith(("/chunks", "/history")) or "\n" in document or document in (".", "..")):
            return await self._get(caller, path_of(bank, "documents", document))
        # The path of such an id is another route's. A search finds the document, but does not give its text.
        found = await self.list_documents(caller, bank, [("q", document), ("limit", "1000")]) or {"items": []}
        return next((row | {"original_text": None} for row in found["items"] if row["id"] == document), None)

    async def document(self, caller: Caller, bank: str, document: str) -> RemoteDocument | None:
        if (found := await self.get_document(caller, bank, document)) is None:
            return None
        text = found.get("original_text")
        known = (found.get("content_hash") or "unknown") if text is None else digest(text)
        updated_at = epoch(found["updated_at"]) if found.get("updated_at") else 0
        tags, metadata, params = (
            found.get("tags") or [],
            found.get("document_metadata"),
            found.get("retain_params") or {},
        )
        return RemoteDocument(text, known, tags, metadata, updated_at, date_of(params.get("event_date")), params)

    async def chunks(self, caller: Caller, bank: str, document: str) -> list[str]:
        """The texts of the document's chunks, in order."""
        found: list[str] = []
        while True:
            query = [("limit", str(_ROWS_PER_PAGE)), ("offset", str(len(found)))]
            page = await self._get(caller, path_of(bank, "documents", document, "chunks", query=query)) or {}
            found += [chunk["chunk_text"] or "" for chunk in page.get("items", ())]
            if len(page.get("items", ())) < _ROWS_PER_PAGE:
                return found

    async def document_of_fact(self, caller: Caller, bank: str, fact: str) -> str | None:
        reply = await self.call_as(caller, "GET", path_of(bank, "memories", fact))
        if not (reply.ok or reply.unavailable):  # The client's own request will be told why.
            return None
        return self._checked(caller, reply).json().get("document_id")

    async def facts_of(self, caller: Caller, bank: str, document: str) -> list[Json]:
        query = [("document_id", document), ("limit", str(_MOST_FACTS))]
        page = await self._get(caller, path_of(bank, "memories", "list", query=query)) or {}
        return list(page.get("items", ()))

    async def facts_with(self, caller: Caller, bank: str, text: str, timeout: float) -> tuple[list[Json], bool]:
        """The newest facts that hold a text in any case, and whether there are more. No model is used."""
        path = path_of(bank, "memories", "list", query=[("q", text), ("limit", str(_FACTS_SEARCHED))])
        page = await self._get(caller, path, timeout) or {}
        return list(page.get("items", ())), page.get("total", 0) > _FACTS_SEARCHED

    async def bank_names(self, caller: Caller, timeout: float) -> list[str]:
        """The first page of the caller's banks."""
        return [
            each["bank_id"] for each in (await self._get(caller, "/v1/default/banks", timeout) or {}).get("banks", ())
        ]

    async def delete_document(self, caller: Caller, bank: str, document: str) -> None:
        await self._change(caller, "DELETE", path_of(bank, "documents", document))

    async def patch_document(self, caller: Caller, bank: str, document: str, patch: Json) -> None:
        await self._change(caller, "PATCH", path_of(bank, "documents", document), to_json(patch))

    async def latest_operations(self, caller: Caller, bank: str, status: str | None = None) -> list[Json]:
        query = [("limit", "100"), *([("status", status)] if status else [])]
        return list((await self._get(caller, path_of(bank, "operations", query=query)) or {}).get("operations", ()))

    async def fact_counts(self, caller: Caller, bank: str, documents: Sequence[str]) -> dict[str, int]:
        """How many facts each document has. Most of a batch that has just been stored is listed first."""
        page = len(documents) > 1 and await self.list_documents(caller, bank, [("limit", str(2 * len(documents)))])
        listed = {row["id"]: row for row in (page or {}).get("items", ())}
        rows = [listed.get(name) or await self.get_document(caller, bank, name) for name in documents]
        return {row["id"]: row["memory_unit_count"] for row in rows if row and "memory_unit_count" in row}

    async def bank_settings(self, caller: Caller, bank: str) -> BankSettings | None:
        """The bank's settings as they are now: `UNREADABLE` if they are not shown, and None if it does not exist."""
        reply = await self.call_as(caller, "GET", path_of(bank, "config"))
        if reply.kind in (ReplyKind.FORBIDDEN, ReplyKind.ABSENT, ReplyKind.FOREIGN):
            return None if "not found" in str(reply.json().get("detail")) else UNREADABLE
        return BankSettings.of(self._checked(caller, reply).json())

    async def count_facts(self, caller: Caller, bank: str, consolidation_state: str) -> int:
        """How many facts are `pending` or `failed`. The bank's statistics say so too, but up to a minute late."""
        query = [("consolidation_state", consolidation_state), ("limit", "1")]
        return int((await self._get(caller, path_of(bank, "memories", "list", query=query)) or {}).get("total", 0))

    async def unconsolidated_ids(self, caller: Caller, bank: str, most: int) -> set[str] | None:
        """The facts that wait for a consolidation, or have failed one. None if there are more than `most`."""
        ids: set[str] = set()
        for state in ("pending", "failed"):
            query = [("consolidation_state", state), ("limit", str(most))]
            page = await self._get(caller, path_of(bank, "memories", "list", query=query)) or {}
            if page.get("total", 0) > most:
                return None
            ids |= {item["id"] for item in page.get("items", ())}
        return ids

    async def recall(self, caller: Caller, bank: str, request: Json) -> Json | None:
        path, timeout = path_of(bank, "memories", "recall"), self.settings().proxy_timeout_seconds
        reply = await self.call_as(caller, "POST", path, to_json(request), timeout)
        return reply.json() if reply.ok else None

    async def has_unconsolidated_facts(self, caller: Caller, bank: str) -> bool:
        return bool(await self.count_facts(caller, bank, "pending") or await self.count_facts(caller, bank, "failed"))

    async def consolidate(self, caller: Caller, bank: str) -> str:
        reply = self._checked(caller, await self.call_as(caller, "POST", path_of(bank, "consolidate"), b"{}"))
        return str(reply.json()["operation_id"])

    async def recover_failed_facts(self, caller: Caller, bank: str) -> int:
        """Make the facts whose consolidation has failed pending again. Returns how many there were."""
        reply = await self.call_as(caller, "POST", path_of(bank, "consolidation", "recover"), b"{}")
        return 0 if reply.absent else int(self._checked(caller, reply).json()["retried_count"])

    async def fails_to_extract(self, caller: Caller, bank: str, text: str, timeout: float) -> bool:
        """Whether a trial extraction of the text alone, which stores nothing, is seen to fail."""
        path, body = path_of(bank, "memories", "dry-run-extract"), to_json({"content": text})
        try:
            return (await self.call_as(caller, "POST", path, body, timeout)).kind is ReplyKind.FAILED
        except Unavailable:
            return False

    async def models_answer(self, caller: Caller, bank: str, timeout: float) -> bool | None:
        """Whether embedding and extraction work on a harmless text, or None if that cannot be asked.

        The text is as long as a chunk, since a model server may fail only on long prompts.
        """
        sentence = "The meeting is on Monday. "
        for route, body in (
            ("recall", {"query": sentence, "budget": "low"}),
            ("dry-run-extract", {"content": sentence * (_PROBE_CHARACTERS // len(sentence))}),
        ):
            path = path_of(bank, "memories", route)
            try:
                reply = await self.call_as(caller, "POST", path, to_json(body), timeout)
            except Unavailable:
                return False
            if reply.unavailable:
                return False
        return True if "facts" in reply.json() else None

    async def _get(self, caller: Caller, path: str, timeout: float | None = None) -> Json | None:
        reply = await self.call_as(caller, "GET", path, timeout=timeout)
        if reply.absent:
            return None
        if found := self._checked(caller, reply).json():
            return found
        raise Unavailable("a reply that is not Hindsight's", reply=reply)

    async def _change(
        self, caller: Caller, method: str, path: str, body: bytes | None = None, tolerated: Sequence[ReplyKind] = ()
    ) -> Reply:
        """Make a change that does no harm if it is made twice, to something that may be absent."""

        async def once() -> Reply:
            reply = await self.call_as(caller, method, path, body)
            return reply if reply.absent or reply.kind in tolerated else self._checked(caller, reply)

        return await despite_deadlock(once)

    def _checked(self, caller: Caller, reply: Reply) -> Reply:
        if reply.refuses_key:
            raise KeyRefused(caller, reply)
        if not reply.ok:
            raise Unavailable(f"HTTP {reply.status}", reply=reply, retry_after=reply.retry_after(self.clock.wall()))
        return reply
