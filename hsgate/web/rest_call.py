"""A REST request: how it is parsed, and how its answer is formatted."""

import json
import os
from collections.abc import Awaitable
from contextlib import ExitStack
from dataclasses import replace
from tempfile import TemporaryFile
from typing import IO
from urllib.parse import quote

from pydantic_core import to_json
from werkzeug.exceptions import RequestEntityTooLarge
from werkzeug.formparser import FormDataParser
from werkzeug.http import parse_options_header

from hsgate.bank.retain import Acknowledgement, Body
from hsgate.errors import GateError
from hsgate.hindsight.bank_settings import PROTECTIVE_KEYS
from hsgate.hindsight.http import Reply, UpstreamError
from hsgate.hindsight.routes import Action
from hsgate.queue.model import Json
from hsgate.queue.parse import File
from hsgate.web.api_call import Answer, ApiCall
from hsgate.web.exchange import header, json_reply, query_of, reply_to_error
from hsgate.web.server import GateRequest

_LARGEST_QUESTION = 256 << 10
_NO_USAGE = {"input_tokens": 0, "output_tokens": 0, "total_tokens": 0}


class RestCall(ApiCall):
    """An `ApiCall` that came over REST."""

    type_field = "type"

    async def forward_once(self) -> Json | None:
        reply = await self.fetch_reply()
        if not reply.allowed:
            raise UpstreamError(reply)
        return reply.json() if reply.ok else None

    async def is_allowed(self) -> bool:
        return True

    @property
    def only_reads(self) -> bool:
        return self.request.method in (b"GET", b"HEAD") or self.target.action is Action.RECALL

    @property
    def query(self) -> list[tuple[str, str]]:
        return query_of(self.request)

    def retain_body(self) -> Body:
        return Body(self.request.size, self.request.body, header(self.request, b"content-type"))

    def question(self) -> Json | None:
        return self._json() if self.request.size <= _LARGEST_QUESTION else None

    def setting_updates(self) -> object:
        if self.request.method == b"DELETE":
            return dict.fromkeys(PROTECTIVE_KEYS)
        body = self._json() or {}
        if self.request.method == b"PATCH":
            return body.get("updates")
        template = body.get("bank")  # There, null leaves a setting as it is.
        return (
            {key: value for key, value in template.items() if value is not None} if isinstance(template, dict) else None
        )

    def _json(self) -> Json | None:
        try:
            value = json.loads(self.body or b"")
        except (ValueError, RecursionError):
            return None
        return value if isinstance(value, dict) else None

    def set_context(self, context: str) -> None:
        self.request.replace_body(json.dumps((self.question() or {}) | {"context": context}).encode())

    def set_fact(self, fact: str) -> None:
        path, mark, query = self.request.uri.partition(b"?")
        before, _, rest = path.rpartition(b"/memories/")
        self.request.uri = b"/".join([before, b"memories", quote(fact).encode(), *rest.split(b"/")[1:]]) + mark + query

    async def respond(self, answer: Answer) -> Reply | None:
        return await answer(self)

    def show(self, value: Json | None, status: int = 200) -> Reply | None:
        if value is None:
            return self.reply
        return replace(self.reply, status=status, body=to_json(value)) if self.reply else json_reply(value, status)

    def show_acknowledgement(self, done: Acknowledgement) -> Reply:
        reply = {
            "success": True,
            "bank_id": done.bank,
            "items_count": done.items_count,
            "async": done.asynchronous,
            "operation_id": done.receipts[0] if done.receipts else None,
            "operation_ids": done.receipts if len(done.receipts) > 1 else None,
            "usage": None if done.asynchronous else _NO_USAGE,
        }
        return json_reply(reply, x_hindsight_gate=done.outcome)

    def show_refused_retain(self, error: GateError) -> Reply:
        return reply_to_error(error)

    def show_document(self, document: Json | None) -> Reply | None:
        return self.show(document) if document else self.show({"detail": "Document not found"}, 404)

    def show_deleted(self, *, existed: bool) -> Reply | None:
        if not existed:
            return self.show_document(None)
        if self.reply and self.reply.absent:  # It was only in the queue.
            message = f"Document '{self.name}' and 0 associated memory units deleted successfully"
            return self.show({"success": True, "message": message, "document_id": self.name, "memory_units_deleted": 0})
        return self.reply

    def show_operation(self, operation: Json | None) -> Reply | None:
        return self.show(operation)

    async def show_cancelled(self, cancelling: Awaitable[Json | None]) -> Reply | None:
        return self.show(await cancelling)

    async def show_passage(self, passage: Json) -> Reply | None:
        return self.show(passage)


def read_form(request: GateRequest, temporary: ExitStack) -> tuple[str, list[tuple[File, IO[bytes]]]]:
    """An upload's `request` field and its files, each in a temporary file. A form that is not one gives neither."""
    media_type, options = parse_options_header(header(request, b"content-type"))

    def new_file(*_: object, **__: object) -> IO[bytes]:
        return temporary.enter_context(TemporaryFile())

    parser = FormDataParser(new_file, max_form_memory_size=1 << 20, max_form_parts=100)
    try:
        request.content.seek(0)
        _, fields, files = parser.parse(request.content, media_type, request.size, options)
    except (RequestEntityTooLarge, ValueError):
        return "", []
    except OSError:
        raise GateError(503, "hsgate has no disk space to hold this request's body.", 60) from None
    sent = [
        (File(f.filename or "", f.content_type, os.fstat(f.stream.fileno()).st_size), f.stream)
        for f in files.getlist("files")
    ]
    return (fields.getlist("request") or [""])[-1], sent
