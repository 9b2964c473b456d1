"""Preparing an operation: which queued writes go in it, and the request that carries them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from zoneinfo import ZoneInfo

from hsgate.core import Component
from hsgate.drain import ledger, operations
from hsgate.drain.transports import CONVERSION
from hsgate.hindsight import tokens
from hsgate.hindsight.aliases import Aliases
from hsgate.hindsight.bank_settings import Protections
from hsgate.hindsight.banks import Bank, Banks
from hsgate.hindsight.client import Hindsight, KeyRefused
from hsgate.hindsight.http import Unavailable
from hsgate.hindsight.monitor import Monitor
from hsgate.queue import intake, long_texts, merge, rows
from hsgate.queue.dead_letters import WEAKER_PROTECTIONS
from hsgate.queue.lifecycle import OperationState
from hsgate.queue.model import CHOSE_THE_ID, Json, Kind, Mode, Operation, RemoteDocument, Run, Write, dated
from hsgate.queue.text import text_of
from hsgate.schedule.policy import Work
from hsgate.times import epoch

_BYTES_PER_TOKEN_AT_MOST = 128  # The longest token in either vocabulary.
_BYTES_PER_TOKEN_OF_PROSE = 6  # A little over the usual. Nothing is lost where it is wrong.
_WEAKER_PROTECTIONS = (
    f"{WEAKER_PROTECTIONS}, or does not show them. Put them back and retry it, or retry it as unprotected, "
    "which may store a secret or a text that the bank would have kept back."
)
_BANK_DELETED = "The bank was deleted after the backup was made. To store this write all the same, retry it."


@dataclass(frozen=True, slots=True)
class _PreparedRun:
    writes: list[Write]
    submission: merge.Submission
    found_unchanged: bool
    """Whether its first write is back from being set aside or backed up, and the document has not changed since."""
    can_batch: bool
    stored: RemoteDocument | None

    @property
    def text(self) -> str:
        return text_of(self.submission.body["items"][0]["content"])


@dataclass(frozen=True, slots=True)
class PreparedRequest:
    operation: Operation
    runs: list[_PreparedRun] = field(repr=False)
    is_resend: bool

    @property
    def body(self) -> Json:
        bodies = [run.submission.body for run in self.runs]
        return bodies[0] | {"items": [item for body in bodies for item in body["items"]]}


@dataclass(kw_only=True, eq=False)
class Preparation(Component):
    """Reads a document's queued writes, and merges them into the request that `Delivery` then sends."""

    hindsight: Hindsight
    aliases: Aliases
    banks: Banks
    monitor: Monitor
    count_within_limit: tokens.CountWithinLimit

    async def prepare(self, work: Work) -> PreparedRequest | None:
        """The work's next request, or None if the queue has changed. An unsent operation keeps its id and writes."""
        bank, unsent = work.bank, await self.database.read(operations.find, work.bank, work.document)
        if unsent and unsent.state is not OperationState.PREPARED:
            return None
        if unsent:
            queued = [await self.database.read(operations.writes_of, run) for run in unsent.runs if not run.revoked]
        else:
            queued = [await self._first_writes(bank, work.document)]
        if not (queued and queued[0]):
            return None
        head = queued[0][0]
        found = await self._bank_of(head)
        if found.id != bank:  # It was an alias, and the writes have just been moved to the bank's own id.
            return None
        if not unsent and await self._must_be_split(head):
            await self.database.write(intake.split, head.seq)
            return None
        prepared = []
        for writes in queued:
            if (run := await self._prepare_run(writes, found, unsent)) is None:
                return None
            prepared.append(run)
        # With a provider's batch API, the documents of one operation get each other's facts.
        if work.others and not unsent and await self.monitor.uses_batch_api(head.caller, bank) is False:
            prepared = await self._fill_batch(prepared[0], work.others, found)
        if len(prepared) == 1:  # The documents of a batch are within the limit on tokens, even together.
            prepared = [await self._for_slicing(prepared[0], found, unsent)]
        operation = await self._operation_for(prepared, unsent)
        # Hindsight gives its next permit to a synchronous request, and not to the rest of the operation before it.
        is_plain = not (unsent or operation.is_batch or head.landed or operation.runs[0].fingerprint.is_sliced)
        may_be_synchronous = work.overtakes and is_plain and operation.kind is Kind.RETAIN
        if may_be_synchronous and await self.monitor.uses_batch_api(head.caller, bank) is False:
            operation = replace(operation, kind=Kind.MULTI_ITEM)
        return PreparedRequest(operation, prepared, is_resend=unsent is not None)

    async def _bank_of(self, write: Write) -> Bank:
        """The write's bank. Protections are read afresh, since they may just have been changed around the gate."""
        bank = await self.aliases.resolve(write.caller, write.bank)
        if bank.protections or write.protections:
            self.banks.forget(bank.id)
            bank = await self.aliases.resolve(write.caller, write.bank)
        if write.protections is None and bank.protections is not None:
            await self.database.write(rows.note_protections, bank.id, write.caller.id, bank.protections)
        return bank

    async def _must_be_split(self, write: Write) -> bool:
        """Whether the gate gave a write's items one shared id, which this Hindsight has turned out not to accept."""
        if not write.body.get(CHOSE_THE_ID):
            return False
        if self.monitor.last_version is None:
            await self.monitor.observe()
        return not self.monitor.capabilities.shared_ids or bool(
            await self.monitor.uses_batch_api(write.caller, write.bank)
        )

    async def _first_writes(self, bank: str, document: str) -> list[Write]:
        most_tokens = self.settings().drain.max_append_tokens
        return await self.database.read(operations.first_writes, bank, document, most_tokens)

    async def _prepare_run(self, writes: list[Write], found: Bank, unsent: Operation | None) -> _PreparedRun | None:
        """The next run of these writes. None if the first must not be sent, and has been set aside."""
        bank = found.settings
        writes = [dated(write, ZoneInfo(bank.zone)) for write in writes]
        head, stored = writes[0], await self._document_before(writes[0])
        tried = [run for run in unsent.runs if run.document == head.document] if unsent else []
        if head.landed and not (any(head.texts) or (stored and stored.text)):  # The document to mend has gone.
            await self.database.write(operations.withdraw, head.seq, tried, self.clock.wall())
            return None
        if obstacle := await self._obstacle(head, stored, found):
            await self.database.write(operations.requeue, tried, self.clock.wall())
            cause, reason = obstacle
            set_aside = operations.set_aside_overtaken if cause == "newer_content" else operations.set_aside_unsent
            await ledger.set_aside(
                self.database,
                head.bank,
                head.document,
                cause,
                lambda db: set_aside(db, head.seq, reason, self.clock.wall()),
            )
            return None

        run = writes if unsent else merge.first_run(writes, stored)
        within_limit = len(run)
        if merge.is_plain_append(run):
            within_limit = await self._count_joined([write.texts[0] for write in run], merge.joins_as_lines(stored))
        if not unsent:
            run = run[: max(within_limit, 1)]
        submission = merge.compose(
            run,
            stored,
            oversized=within_limit < len(run),
            chunk_size=bank.chunk_size,
            joins_in_new_documents=self.monitor.capabilities.joins_in_new_documents,
        )
        if tried:
            submission = merge.sent_again(submission, tried[0].fingerprint)
        unchanged = head.absent_since is not None and not merge.has_changed_since(head, stored)
        protection = bank.protections.for_strategy(head.items[0].get("strategy"))
        can_batch = merge.can_batch(head, submission, stored, screened=not protection.shows_text)
        return _PreparedRun(run, submission, unchanged, can_batch, stored)

    async def _for_slicing(self, run: _PreparedRun, bank: Bank, unsent: Operation | None) -> _PreparedRun:
        """The run, prepared by `long_texts.for_slicing` if its text is so long that Hindsight will slice it."""
        head, earlier = run.writes[0], unsent.runs[0].fingerprint if unsent and not unsent.is_batch else None
        is_mend = head.landed is not None and head.landed.mends_gaps
        if not (is_mend or (earlier.is_sliced if earlier else await self._is_long_replace(run))):
            return run
        # Hindsight cuts an append apart from the text before it, so up to one append may follow a short first chunk.
        short = bank.settings.chunk_size + self.settings().drain.max_append_tokens * _BYTES_PER_TOKEN_OF_PROSE
        return replace(run, submission=long_texts.for_slicing(run.submission, head, run.stored, earlier, short))

    async def _is_long_replace(self, run: _PreparedRun) -> bool:
        body = run.submission.body
        if run.writes[0].kind is Kind.UPLOAD:  # Only Hindsight can count the tokens of a file.
            return bool(body["file"]["size"] > self.settings().drain.max_append_tokens)
        if body["items"][0].get("update_mode") == Mode.APPEND:
            return False
        return not await self._count_joined(["\n".join(text_of(item["content"]) for item in body["items"])], True)

    async def _obstacle(self, write: Write, stored: RemoteDocument | None, bank: Bank) -> tuple[str, str] | None:
        """Why a write must not be sent, as a word for the log and a sentence for the operator."""
        if conflict := merge.conflict(write, stored):
            return "newer_content", conflict
        if await self._is_for_a_bank_deleted_since_its_backup(write):
            return "bank_deleted", _BANK_DELETED
        strategy = write.items[0].get("strategy")
        present, own = (
            each.for_strategy(strategy) for each in (bank.settings.protections, Protections.of_write(write.protections))
        )
        # A bank that is not checked has refused the key, and will refuse the write. A repair sends only stored text.
        if bank.checked and not (write.landed or present.covers(own)):
            return "weaker_protections", _WEAKER_PROTECTIONS
        return None

    async def _is_for_a_bank_deleted_since_its_backup(self, write: Write) -> bool:
        if not write.restored or write.absent_since is None:
            return False
        created_at = await self.banks.created_at(write.caller, write.bank)
        return created_at is not None and (not created_at or epoch(created_at) > write.absent_since)

    async def _document_before(self, write: Write) -> RemoteDocument | None:
        """The stored document. A new replace can go without: its key may only retain, or a proxy may refuse the id."""
        try:
            return await self.hindsight.document(write.caller, write.bank, write.document)
        except (KeyRefused, Unavailable) as failure:
            refused = failure.reply is not None and not failure.reply.unavailable
            if refused and write.mode is Mode.REPLACE and write.absent_since is None:
                return None
            raise

    async def _count_joined(self, texts: Sequence[str], as_lines: bool) -> int:
        """How many of the first texts stay within the limit on tokens."""
        limit = self.settings().drain.max_append_tokens
        if len(merge.joined(texts, as_lines).encode()) <= limit:  # No token is shorter than a byte.
            return len(texts)
        if len(texts[0]) > limit * _BYTES_PER_TOKEN_AT_MOST:
            return 0
        return await self.count_within_limit(texts, as_lines, limit).addTimeout(tokens.TIMEOUT_SECONDS, self.clock)

    async def _fill_batch(self, first: _PreparedRun, others: Sequence[str], bank: Bank) -> list[_PreparedRun]:
        """The first run, and those of the other documents that can go in the same request."""
        head, batch = first.writes[0], [first]
        room = self.settings().drain.max_append_tokens * _BYTES_PER_TOKEN_OF_PROSE - len(first.text)
        for document in others:
            if room <= 0 or not first.can_batch:
                break
            writes = await self._first_writes(head.bank, document)
            if not writes or writes[0].operation or writes[0].caller.id != head.caller.id:
                continue
            run = await self._prepare_run(writes, bank, None)
            if run and run.can_batch and merge.common_part(run.submission) == merge.common_part(first.submission):
                batch.append(run)
                room -= len(run.text)
        if len(batch) == 1:
            return batch
        return batch[: max(await self._count_joined([run.text for run in batch], as_lines=True), 1)]

    async def _operation_for(self, prepared: Sequence[_PreparedRun], unsent: Operation | None) -> Operation:
        newest, now = prepared[-1].writes[-1], self.clock.seconds()
        name = unsent.id if unsent else self.new_id()
        runs = tuple(Run(name, newest.bank, run.writes[0].document, run.submission.fingerprint) for run in prepared)
        if unsent:  # Its earlier try may still be on the road.
            return replace(unsent, runs=runs, may_land_until=now + self.settings().drain.submit_timeout_seconds)
        operation = Operation(
            name, newest.kind, newest.bank, newest.caller, runs, now, newest.traceparent, len(runs) > 1
        )
        if newest.kind is not Kind.UPLOAD:
            return operation
        latest = await self.hindsight.operations_since(newest.caller, newest.bank, CONVERSION, None)
        return replace(operation, latest_upload=latest[0]["created_at"] if latest else None)
