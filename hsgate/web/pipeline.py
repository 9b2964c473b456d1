"""What the gate does with a call that the queue has a part in, whichever protocol it came by.

The route table says which steps apply: ask whether it is allowed, deliver what it must not overtake, remove what has
landed in deleted documents, and then queue it, overlay it or forward it.
"""

from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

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
from hsgate.web.api_call import ApiCall
from hsgate.web.exchange import headers_to_ask_with, json_reply, traceparent_of
from hsgate.web.rest_call import read_form

_FACT_REPLACED = (
    "Nothing was changed: a newer version of this fact's document has just been stored, and no single fact of it has "
    "the same text. Recall again, and use the id that you then get."
)


class _Delete(NamedTuple):
    bank: str
    caller: str | None
    """None if Hindsight has not shown which bank the caller means."""
    moment: tuple[float, int]
    """The time, and the number of the newest write."""


@dataclass(kw_only=True, eq=False)
class Pipeline(Component):
    """Answers the calls that the queue has a part in. `Router` calls it, and relays any call that gets no reply."""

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

    def has_a_part_in(self, call: ApiCall) -> bool:
        return call.target.reply_is_read or self._queue_has_a_part_in(call)

    async def answer(self, call: ApiCall) -> Reply | None:
        """The reply to a call, or None if the relay is to forward it."""
        delete = await self._delete_asked_for(call)
        reply = await self._answer_with_queue(call) if self._queue_has_a_part_in(call) else None
        if reply is None and call.target.reply_is_read:
            await call.forward()
            reply = call.reply
        if call.target.route.changes_facts and call.target.reply_is_read and call.bank and reply and reply.ok:
            await self.consolidations.note_change(call.caller, call.bank)  # The client may recall as soon as it hears.
        if delete:
            await self.restores.note_delete(delete.bank, call.name or None, delete.caller, delete.moment)
            if delete.caller and reply and reply.ok and not call.has_failed:
                await self.deletes.note_in_fates(delete.bank, call.name or None, delete.caller, delete.moment[1])
        return reply

    async def _delete_asked_for(self, call: ApiCall) -> _Delete | None:
        """What to record of a call that deletes a document or all of a bank. It is found before the call is made."""
        if not call.target.rules.deletes or (call.target.action is Action.CLEAR_BANK and dict(call.query).get("type")):
            return None
        bank, caller = call.bank, None
        with suppress(UpstreamError, Unavailable):  # Hindsight may take over MCP what it refuses over REST.
            if bank:
                bank, caller = await self.aliases.id_of(call.caller, bank), call.caller.id
        return _Delete(bank, caller, await self.restores.moment())

    def _queue_has_a_part_in(self, call: ApiCall) -> bool:
        rules = call.target.rules
        if rules.with_empty_queue or _names_a_passage(call):
            return True
        if rules.handling is Handling.FORWARDED:
            return self.deletes.any_may_land and bool(call.bank) and call.target.action is not Action.MCP
        if call.target.action is Action.RECALL and self.recall.may_add_to(call.caller):
            return True
        return self.order.anything_queued or (rules.touches is Touches.FACT and self.facts.any_replaced)

    async def _answer_with_queue(self, call: ApiCall) -> Reply | None:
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

        if rules.handling is Handling.OVERLAID and (reply := await self._overlay(call, forward)):
            return reply
        if is_repeatable and await self.deletes.may_land_in(call.caller, call.bank):
            await forward()
        return call.reply

    # Delivering first.

    async def _why_rest_cannot_be_used(self, call: ApiCall) -> Cause | None:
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

    async def _deliver_all_that_it_may_touch(self, call: ApiCall, cause: Cause) -> None:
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

    async def _deliver_what_it_touches(self, call: ApiCall) -> None:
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

    async def _follow_fact(self, call: ApiCall) -> None:
        fact = await self.facts.id_after_delivery(call.caller, call.bank, call.name)
        if fact is None:
            raise GateError(409, _FACT_REPLACED)
        if fact != call.name:
            call.set_fact(fact)

    # Queueing.

    async def _retain(self, call: ApiCall) -> Reply | None:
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

    async def _upload(self, call: ApiCall) -> Reply | None:
        with ExitStack() as temporary:
            options, files = await self.offload(lambda: read_form(call.request, temporary))
            ids = await self.uploads.accept(call.caller, call.bank, options, files, traceparent_of(call.request))
        if ids is None:
            call.unpaced = Cause.UNUSUAL
            return None
        return json_reply({"operation_ids": ids}, x_hindsight_gate="queued")

    # Overlaying.

    async def _overlay(self, call: ApiCall, forward: Forward) -> Reply | None:
        """Answer a call from Hindsight's reply and the queue together. None if the queue has nothing to add."""
        caller, bank, name = call.caller, call.bank, call.name
        match call.target.action:
            case Action.RECALL:
                return await self._recall(call, forward)
            case Action.REFLECT:
                await self._add_context_to_reflect(call)
            case Action.GET_FACT if _names_a_passage(call):
                return await call.show_passage(await self.recall.passage(caller, bank, name))
            case Action.GET_DOCUMENT:
                return await self._get_document(call, forward)
            case Action.LIST_DOCUMENTS:
                return await self._list_documents(call, forward)
            case Action.PATCH_DOCUMENT:
                return await self._patch_document(call, forward)
            case Action.DELETE_DOCUMENT:
                if owners := await self.order.prepare_delete(caller, bank, name):
                    existed = await self.deletes.delete_document(caller, bank, name, owners, forward)
                    return call.show_deleted(existed=existed)
            case Action.CLEAR_BANK:
                return await self._clear_bank(call, forward)
            case Action.DELETE_BANK:
                owners = await self.order.prepare_delete(caller, bank, None)
                await self.deletes.delete_bank(caller, bank, owners or [caller.id], forward)
                return call.reply
            case Action.GET_OPERATION:
                return call.show_operation(await self.operations.poll(caller, bank, name, forward))
            case Action.CANCEL_OPERATION:
                return await call.show_cancelled(self.operations.cancel(caller, bank, name, forward))
            case Action.RETRY_OPERATION:
                return call.show(await self.operations.retry(caller, bank, name, forward))
            case Action.DELETE_OPERATION:
                return call.show(await self.operations.delete(caller, bank, name, forward))
            case Action.STATS:
                return call.show(await self.operations.stats(caller, bank, forward))
            case Action.VERSION:
                return await self._version(call)
        return None

    async def _get_document(self, call: ApiCall, forward: Forward) -> Reply | None:
        await self.order.deliver_others_writes(call.caller, call.bank, call.name)
        bank = await self.order.bank_with_own_writes(call.caller, call.bank, None)
        read = await self.documents.get(call.caller, bank, call.name, forward) if bank else None
        return call.show_document(read.document) if read else None

    async def _list_documents(self, call: ApiCall, forward: Forward) -> Reply | None:
        if await self.order.has_others_writes(call.caller, call.bank):
            _note_omitted(call, "other-key")
        bank = await self.order.bank_with_own_writes(call.caller, call.bank, None)
        page = await self.listing.page(call.caller, bank, call.query, forward) if bank else None
        if page and page.has_unsearched_text:
            _note_omitted(call, "unsearched-text")
        return call.show(page.answer if page else None)

    async def _patch_document(self, call: ApiCall, forward: Forward) -> Reply | None:
        await self.order.deliver_others_writes(call.caller, call.bank, call.name)
        if bank := await self.order.bank_with_own_writes(call.caller, call.bank, call.name):
            exists = await self.documents.patch(call.caller, bank, call.name, call.body or b"", forward)
            return call.show({"success": True}) if exists else call.show_document(None)
        return None

    async def _clear_bank(self, call: ApiCall, forward: Forward) -> Reply | None:
        """Clear a bank. Clearing one type of fact leaves the documents, and no queued write holds an observation."""
        fact_type = dict(call.query).get("type")
        if not fact_type and (owners := await self.order.prepare_delete(call.caller, call.bank, None)):
            await self.deletes.clear_bank(call.caller, call.bank, owners, forward)
        elif fact_type and fact_type != "observation":
            await self.order.deliver(call.caller, call.bank)
        return call.reply

    async def _recall(self, call: ApiCall, forward: Forward) -> Reply | None:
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

    async def _add_context_to_reflect(self, call: ApiCall) -> None:
        if question := call.question() if self.recall.may_find(call.caller) else None:
            context, is_complete = await self.recall.context(call.caller, call.bank, question)
            if context:
                call.set_context(context)
            if not is_complete:
                _note_omitted(call, "unsearched-text")

    async def _version(self, call: ApiCall) -> Reply:
        if reply := await self.monitor.ask_version(call.target.template, headers_to_ask_with(call.request)):
            return reply
        headers = Headers({"content-type": ["application/json"], "x-hindsight-gate": ["remembered"]})
        return Reply(200, self.monitor.last_version or b"", headers)


def _note_omitted(call: ApiCall, what: str) -> None:
    call.request.responseHeaders.addRawHeader("x-hindsight-gate-omitted", what)


def _names_a_passage(call: ApiCall) -> bool:
    return call.target.rules.names_a_fact and bool(passages.document_of(call.name))
