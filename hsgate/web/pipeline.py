"""What the gate does with a call that the queue has a part in, whichever protocol it came by.

The route table says which steps apply: ask whether it is allowed, deliver what it must not overtake, remove what has
landed in deleted documents, and then queue it, overlay it or forward it.
"""

from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial

from twisted.web.http_headers import Headers

from hsgate.bank.documents import Documents
from hsgate.bank.facts import Facts
from hsgate.bank.listing import Listing
from hsgate.bank.order import Order
from hsgate.bank.polls import Operations
from hsgate.bank.retain import Disposition, Retains, Uploads
from hsgate.core import Component
from hsgate.drain.consolidation import Consolidations
from hsgate.drain.deletes import Deletes
from hsgate.drain.restores import Restores
from hsgate.errors import GateError
from hsgate.hindsight.aliases import Aliases
from hsgate.hindsight.bank_settings import protective
from hsgate.hindsight.banks import Banks
from hsgate.hindsight.http import Forward, Reply, Unavailable, UpstreamError
from hsgate.hindsight.monitor import Monitor
from hsgate.hindsight.routes import Action, Handling, Route, Touches
from hsgate.recall import passages
from hsgate.recall.answers import Recall, cannot_change_passage
from hsgate.status.counts import Cause
from hsgate.web.call import Call
from hsgate.web.exchange import headers_to_ask_with, json_reply, traceparent_of
from hsgate.web.rest_call import read_form

_FACT_REPLACED = (
    "Nothing was changed: a newer version of this fact's document has just been stored, and no single fact of it has "
    "the same text. Recall again, and use the id that you then get."
)

_Handler = Callable[[Call, Forward], Awaitable[Reply | None]]


@dataclass(kw_only=True, eq=False)
class Pipeline(Component):
    """The steps for a call that the queue has a part in. A reply of None leaves the request to the relay."""

    banks: Banks
    order: Order
    aliases: Aliases
    deletes: Deletes
    consolidations: Consolidations
    restores: Restores
    retains: Retains
    uploads: Uploads
    documents: Documents
    listing: Listing
    operations: Operations
    recall: Recall
    facts: Facts
    monitor: Monitor

    def has_a_part_in(self, call: Call) -> bool:
        return call.target.reply_is_read or self._queue_has_a_part_in(call)

    async def answer(self, call: Call) -> Reply | None:
        if not call.target.rules.deletes or (call.target.action is Action.CLEAR_BANK and dict(call.query).get("type")):
            return await self._answer(call)
        bank, caller = call.bank, None
        with suppress(UpstreamError, Unavailable):  # Hindsight may take over MCP what it refuses over REST.
            if bank:
                bank, caller = await self.aliases.id_of(call.caller, bank), call.caller.id
        moment, reply = await self.restores.moment(), await self._answer(call)
        await self.restores.note_delete(bank, call.name or None, caller, moment)
        if caller and reply and reply.ok and not call.has_failed:
            await self.deletes.note_in_fates(bank, call.name or None, caller, moment[1])
        return reply

    async def _answer(self, call: Call) -> Reply | None:
        reply = await self._answer_with_queue(call) if self._queue_has_a_part_in(call) else None
        if reply is None and call.target.reply_is_read:
            await call.forward()
            reply = call.reply
        if call.target.route.changes_facts and call.target.reply_is_read and call.bank and reply and reply.ok:
            await self.consolidations.note_change(call.caller, call.bank)  # The client may recall as soon as it hears.
        return reply

    def _queue_has_a_part_in(self, call: Call) -> bool:
        rules = call.target.rules
        if rules.with_empty_queue or _names_a_passage(call):
            return True
        if rules.handling is Handling.FORWARDED:
            return self.deletes.any_may_land and bool(call.bank) and call.target.action is not Action.MCP
        if call.target.action is Action.RECALL and self.recall.may_add_to(call.caller):
            return True
        return self.order.anything_queued or (rules.touches is Touches.FACT and self.facts.any_replaced)

    async def _answer_with_queue(self, call: Call) -> Reply | None:
        action, rules, names_a_passage = call.target.action, call.target.rules, _names_a_passage(call)

        # Before anything is queued, made due or shown, Hindsight must have shown that it would allow the call.
        may_deliver = rules.touches is not Touches.NOTHING and self.order.anything_queued
        if (rules.handling is Handling.QUEUED or may_deliver or names_a_passage) and not await call.is_allowed():
            if rules.deletes:
                raise UpstreamError(await call.fetch_reply())
            call.target = replace(call.target, route=Route(Action.OTHER))
            return None
        if names_a_passage and action is not Action.GET_FACT:
            raise cannot_change_passage(call.name)
        if cause := await self._why_rest_cannot_be_used(call):
            await self._deliver_all_that_it_may_touch(call, cause)
            return None

        if rules.handling is Handling.QUEUED:
            return await (self._retain(call) if action is Action.RETAIN else self._upload(call))
        if rules.handling is Handling.DELIVERED_FIRST:
            await self._deliver_what_it_touches(call)

        # Nothing may see, or build on, what an operation has stored in a document that was deleted meanwhile.
        is_repeatable = call.only_reads and action is not Action.TRANSFER
        forward: Forward = call.forward
        if is_repeatable:
            forward = partial(self.deletes.read_without_deleted, call.caller, call.bank, call.forward)
        else:
            await self.deletes.delete_what_has_landed(call.caller, call.bank)

        if rules.handling is Handling.OVERLAID and (reply := await self._overlays[action](call, forward)):
            return reply
        if is_repeatable and await self.deletes.may_land_in(call.caller, call.bank):
            await forward()
        return call.reply

    # Delivering first.

    async def _why_rest_cannot_be_used(self, call: Call) -> Cause | None:
        """Why an MCP call cannot be queued or overlaid, if so. Both need REST, with the caller's own key."""
        if not call.target.over_mcp:
            return None
        if not call.bank:
            return Cause.MCP_BANK
        if "/" in call.bank:
            return Cause.MCP_KEY
        try:
            await self.banks.find(call.caller, call.bank)
        except UpstreamError:
            return Cause.MCP_KEY
        return None

    async def _deliver_all_that_it_may_touch(self, call: Call, cause: Cause) -> None:
        rules = call.target.rules
        if rules.handling is Handling.QUEUED:
            call.unpaced = cause
        if call.target.action is Action.LIST_DOCUMENTS:
            _note_omitted(call, "queued-writes")
        if rules.touches is Touches.DOCUMENT and call.name:
            await self.order.deliver_all(call.bank or None, call.name)
        elif rules.touches in (Touches.FACT, Touches.BANK) or (
            rules.touches is Touches.PROTECTIONS and protective(call.setting_updates())
        ):
            await self.order.deliver_all(call.bank or None, None)

    async def _deliver_what_it_touches(self, call: Call) -> None:
        match call.target.rules.touches:
            case Touches.DOCUMENT:
                await self.order.deliver(call.caller, call.bank, [call.name])
            case Touches.FACT:
                await self._follow_fact(call)
            case Touches.PROTECTIONS:
                await self.order.deliver_if_protections_change(
                    call.caller, call.bank, protective(call.setting_updates())
                )
            case Touches.BANK:
                documents = [value for key, value in call.query if key == "document_id"]
                await self.order.deliver(call.caller, call.bank, documents or None)
                if other_bank := dict(call.query).get("target_bank_id"):
                    await self.order.deliver(call.caller, other_bank)

    async def _follow_fact(self, call: Call) -> None:
        fact = await self.facts.id_after_delivery(call.caller, call.bank, call.name)
        if fact is None:
            raise GateError(409, _FACT_REPLACED)
        if fact != call.name:
            call.set_fact(fact)

    # Queueing.

    async def _retain(self, call: Call) -> Reply | None:
        try:
            done = await self.retains.accept(call.caller, call.bank, call.retain_body(), traceparent_of(call.request))
        except GateError as error:
            if reply := call.show_refused_retain(error):
                return reply
            await self.order.deliver(call.caller, call.bank, [call.name] if call.name else [])
            call.unpaced = Cause.UNUSUAL
            return None
        if done.outcome is Disposition.FORWARD:
            call.unpaced = Cause.MAY_BE_BLOCKED
            return None
        return call.show_acknowledgement(done)

    async def _upload(self, call: Call) -> Reply | None:
        with ExitStack() as temporary:
            options, files = await self.offload(lambda: read_form(call.request, temporary))
            ids = await self.uploads.accept(call.caller, call.bank, options, files, traceparent_of(call.request))
        if ids is None:
            call.unpaced = Cause.UNUSUAL
            return None
        return json_reply({"operation_ids": ids}, x_hindsight_gate="queued")

    # Overlays. One that has nothing to add returns None, and the call is forwarded.

    @cached_property
    def _overlays(self) -> dict[Action, _Handler]:
        return {
            Action.GET_DOCUMENT: self._get_document,
            Action.LIST_DOCUMENTS: self._list_documents,
            Action.PATCH_DOCUMENT: self._patch_document,
            Action.DELETE_DOCUMENT: self._delete_document,
            Action.CLEAR_BANK: self._clear_bank,
            Action.DELETE_BANK: self._delete_bank,
            Action.GET_OPERATION: self._get_operation,
            Action.CANCEL_OPERATION: self._cancel_operation,
            Action.RETRY_OPERATION: self._retry_operation,
            Action.DELETE_OPERATION: self._delete_operation,
            Action.GET_FACT: self._get_fact,
            Action.RECALL: self._recall,
            Action.REFLECT: self._reflect,
            Action.STATS: self._stats,
            Action.VERSION: self._version,
        }

    async def _get_document(self, call: Call, forward: Forward) -> Reply | None:
        await self.order.deliver_others_writes(call.caller, call.bank, call.name)
        bank = await self.order.bank_with_own_writes(call.caller, call.bank, None)
        read = await self.documents.get(call.caller, bank, call.name, forward) if bank else None
        return call.show_document(read.document) if read else None

    async def _list_documents(self, call: Call, forward: Forward) -> Reply | None:
        if await self.order.has_others_writes(call.caller, call.bank):
            _note_omitted(call, "other-key")
        bank = await self.order.bank_with_own_writes(call.caller, call.bank, None)
        page = await self.listing.page(call.caller, bank, call.query, forward) if bank else None
        if page and page.has_unsearched_text:
            _note_omitted(call, "unsearched-text")
        return call.show(page.answer if page else None)

    async def _patch_document(self, call: Call, forward: Forward) -> Reply | None:
        await self.order.deliver_others_writes(call.caller, call.bank, call.name)
        if bank := await self.order.bank_with_own_writes(call.caller, call.bank, call.name):
            exists = await self.documents.patch(call.caller, bank, call.name, call.body or b"", forward)
            return call.show({"success": True}) if exists else call.show_document(None)
        return None

    async def _delete_document(self, call: Call, forward: Forward) -> Reply | None:
        if owners := await self.order.prepare_delete(call.caller, call.bank, call.name):
            existed = await self.deletes.delete_document(call.caller, call.bank, call.name, owners, forward)
            return call.show_deleted(existed=existed)
        return None

    async def _clear_bank(self, call: Call, forward: Forward) -> Reply | None:
        """Clear a bank. Clearing one type of fact leaves the documents, and no queued write holds an observation."""
        fact_type = dict(call.query).get("type")
        if not fact_type and (owners := await self.order.prepare_delete(call.caller, call.bank, None)):
            await self.deletes.clear_bank(call.caller, call.bank, owners, forward)
        elif fact_type and fact_type != "observation":
            await self.order.deliver(call.caller, call.bank)
        return call.reply

    async def _delete_bank(self, call: Call, forward: Forward) -> Reply | None:
        owners = await self.order.prepare_delete(call.caller, call.bank, None)
        await self.deletes.delete_bank(call.caller, call.bank, owners or [call.caller.id], forward)
        return call.reply

    async def _get_operation(self, call: Call, forward: Forward) -> Reply | None:
        return call.show_operation(await self.operations.poll(call.caller, call.bank, call.name, forward))

    async def _cancel_operation(self, call: Call, forward: Forward) -> Reply | None:
        return await call.show_cancelled(self.operations.cancel(call.caller, call.bank, call.name, forward))

    async def _retry_operation(self, call: Call, forward: Forward) -> Reply | None:
        return call.show(await self.operations.retry(call.caller, call.bank, call.name, forward))

    async def _delete_operation(self, call: Call, forward: Forward) -> Reply | None:
        return call.show(await self.operations.delete(call.caller, call.bank, call.name, forward))

    async def _get_fact(self, call: Call, _: Forward) -> Reply | None:
        if _names_a_passage(call):
            return await call.show_passage(await self.recall.passage(call.caller, call.bank, call.name))
        return None

    async def _recall(self, call: Call, forward: Forward) -> Reply | None:
        question = call.question() if self.recall.may_add_to(call.caller) else None
        if not question:
            return None
        answer = await self.recall.answer(call.caller, call.bank, question, forward, call.type_field)
        if not answer.is_complete:
            _note_omitted(call, "unsearched-text")
        reply = call.show(answer.changed)
        if reply and answer.passages:
            reply.headers.setRawHeaders("x-hindsight-gate-queued", [str(answer.passages)])
        return reply

    async def _reflect(self, call: Call, _: Forward) -> None:
        if question := call.question() if self.recall.may_find(call.caller) else None:
            context, is_complete = await self.recall.context(call.caller, call.bank, question)
            if context:
                call.set_context(context)
            if not is_complete:
                _note_omitted(call, "unsearched-text")

    async def _stats(self, call: Call, forward: Forward) -> Reply | None:
        return call.show(await self.operations.stats(call.caller, call.bank, forward))

    async def _version(self, call: Call, _: Forward) -> Reply:
        if reply := await self.monitor.ask_version(call.target.template, headers_to_ask_with(call.request)):
            return reply
        headers = Headers({"content-type": ["application/json"], "x-hindsight-gate": ["remembered"]})
        return Reply(200, self.monitor.last_version or b"", headers)


def _note_omitted(call: Call, what: str) -> None:
    call.request.responseHeaders.addRawHeader("x-hindsight-gate-omitted", what)


def _names_a_passage(call: Call) -> bool:
    return call.target.rules.names_a_fact and bool(passages.document_of(call.name))
