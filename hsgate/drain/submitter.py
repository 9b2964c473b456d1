"""The first half of a delivery: prepare a request, commit its operation, and submit it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from zoneinfo import ZoneInfo

from hsgate.clock import Clock
from hsgate.config.settings import Settings
from hsgate.drain import operations
from hsgate.drain.resends import Resends
from hsgate.drain.transports import RetainKind
from hsgate.hindsight import tokens
from hsgate.hindsight.aliases import Aliases
from hsgate.hindsight.bank_settings import BankSettings
from hsgate.hindsight.client import Hindsight, KeyRefused
from hsgate.hindsight.http import Unavailable
from hsgate.hindsight.reports import Report
from hsgate.queue import merge
from hsgate.queue.database import Database
from hsgate.queue.merge import can_share, common_part
from hsgate.queue.model import Json, Kind, Mode, Operation, RemoteDocument, Run, Write, dated
from hsgate.queue.text import text_of
from hsgate.schedule.policy import Work
from hsgate.telemetry import logs
from hsgate.telemetry.metrics import Metrics

_BYTES_PER_TOKEN_AT_MOST = 128  # The longest token in either vocabulary.
_BYTES_PER_TOKEN_OF_PROSE = 6  # A little over the usual. It only bounds what is prepared for a batch.


@dataclass(frozen=True, slots=True)
class _Share:
    """One document's share of a request."""

    writes: list[Write]
    submission: merge.Submission
    unchanged: bool
    """Its first write is back from being set aside or backed up, and the document has not changed since."""
    can_share: bool

    @property
    def text(self) -> str:
        return text_of(self.submission.body["items"][0]["content"])


@dataclass(frozen=True, slots=True)
class Request:
    operation: Operation
    shares: list[_Share] = field(repr=False)
    first_try: bool

    @property
    def body(self) -> Json:
        bodies = [share.submission.body for share in self.shares]
        return bodies[0] | {"items": [item for body in bodies for item in body["items"]]}


@dataclass(frozen=True, kw_only=True)
class Submitter:
    database: Database
    hindsight: Hindsight
    aliases: Aliases
    resends: Resends
    count_within_limit: tokens.CountWithinLimit
    new_id: Callable[[], str]
    settings: Callable[[], Settings]
    clock: Clock
    metrics: Metrics

    async def prepare(self, work: Work) -> Request | None:
        """An operation that Hindsight never got keeps its id and its writes."""
        bank, unsent = work.bank, await self.database.read(operations.find, work.bank, work.document)
        if unsent:
            queued = [await self.database.read(operations.writes_of, run) for run in unsent.runs if not run.revoked]
        else:
            queued = [await self._first_writes(bank, work.document)]
        if not (queued and queued[0]):
            return None
        found = await self.aliases.resolve(queued[0][0].caller, bank)
        if found.id != bank:  # It was an alias, and the writes have just been moved to the bank's own id.
            return None
        shares = [share for writes in queued if (share := await self._share(writes, found.settings, unsent))]
        if len(shares) < len(queued):
            return None
        if work.others and not unsent:
            shares = await self._batch(shares[0], work.others, found.settings)

        newest, name = shares[-1].writes[-1], unsent.id if unsent else self.new_id()
        kind = unsent.kind if unsent else Kind.BATCH if len(shares) > 1 else newest.kind
        runs = tuple(Run(name, bank, share.writes[0].document, share.submission.fingerprint) for share in shares)
        operation = Operation(name, kind, bank, newest.caller, runs, self.clock.seconds(), newest.traceparent)
        return Request(operation, shares, first_try=not unsent)

    async def commit(self, request: Request) -> bool:
        writes = [write for share in request.shares for write in share.writes]
        unchanged = [share.writes[0] for share in request.shares if share.unchanged]
        return await self.database.write(operations.begin, request.operation, writes, unchanged)

    async def submit(self, request: Request, kind: RetainKind) -> Report:
        if not request.first_try:
            await self.resends.note()
        try:
            report = await kind.submit(request.operation, request.body)
        except (KeyRefused, Unavailable) as failure:
            if isinstance(failure, KeyRefused) or failure.never_sent:
                await self.take_back(request)
            raise
        if report.submitted_bytes:
            await self.acknowledge(request.operation, report.submitted_bytes)
        return report

    async def acknowledge(self, operation: Operation, size: int) -> None:
        self.metrics.submitted.inc()
        self.metrics.submitted_bytes.inc(size)
        await self.database.write(operations.acknowledge, operation, size)

    async def take_back(self, request: Request) -> None:
        """For a request that was not sent. An earlier try at the same operation may still be on its way."""
        runs = request.operation.runs
        if request.first_try:
            await self.database.write(operations.withdraw, runs, self.clock.wall())
        else:
            await self.database.write(operations.postpone, runs[0].bank, runs[0].document, self.clock.seconds())

    async def _first_writes(self, bank: str, document: str) -> list[Write]:
        return await self.database.read(
            operations.first_writes, bank, document, self.settings().drain.max_append_tokens
        )

    async def _batch(self, first: _Share, others: Sequence[str], bank: BankSettings) -> list[_Share]:
        """With those of the other documents that can go in the same request, within the limit on tokens."""
        head, limit, shares = first.writes[0], self.settings().drain.max_append_tokens, [first]
        room = limit * _BYTES_PER_TOKEN_OF_PROSE - len(first.text)
        for document in others if first.can_share else ():
            if room <= 0:
                break
            writes = await self._first_writes(head.bank, document)
            if not writes or writes[0].operation or writes[0].caller.id != head.caller.id:
                continue
            share = await self._share(writes, bank, None)
            if share and share.can_share and common_part(share.submission) == common_part(first.submission):
                shares.append(share)
                room -= len(share.text)
        texts = [share.text for share in shares]
        return shares[: max(await self._count_joined(texts, as_lines=True), 1)] if len(shares) > 1 else shares

    async def _share(self, writes: list[Write], bank: BankSettings, unsent: Operation | None) -> _Share | None:
        writes = [dated(write, ZoneInfo(bank.zone)) for write in writes]
        head, stored = writes[0], await self._stored(writes[0])
        tried = [run for run in unsent.runs if run.document == head.document] if unsent else []
        if conflict := merge.conflict(head, stored):
            await self.database.write(operations.withdraw, tried, self.clock.wall())
            await self.database.write(operations.hold_back, head, conflict, self.clock.wall())
            logs.warn("set_aside", bank=head.bank, document=head.document, writes=1, cause="newer_content")
            return None

        run = writes if unsent else merge.first_run(writes, stored)
        count = await self._count_within_limit(run, stored)
        run = run if unsent else run[: max(count, 1)]
        unchanged = head.absent_since is not None and not merge.has_changed_since(head, stored)
        submission = merge.compose(run, stored, oversized=count < len(run))
        if tried:
            submission = merge.sent_again(submission, tried[0].fingerprint)
        return _Share(run, submission, unchanged, can_share(head, submission, stored, screened=bank.screens_secrets))

    async def _stored(self, write: Write) -> RemoteDocument | None:
        """A new replace can go unread: a key may be allowed only to retain, or a proxy may refuse the id as a path."""
        try:
            return await self.hindsight.document(write.caller, write.bank, write.document)
        except (KeyRefused, Unavailable) as failure:
            refused = failure.reply and not failure.reply.unavailable
            if refused and write.mode is Mode.REPLACE and write.absent_since is None:
                return None
            raise

    async def _count_within_limit(self, run: Sequence[Write], stored: RemoteDocument | None) -> int:
        """How many of the run's writes stay within the limit on an append's tokens."""
        if not merge.is_plain_append(run):
            return len(run)
        return await self._count_joined([write.texts[0] for write in run], as_lines=merge.joins_as_lines(stored))

    async def _count_joined(self, texts: Sequence[str], *, as_lines: bool) -> int:
        limit = self.settings().drain.max_append_tokens
        if len(merge.joined(texts, as_lines).encode()) <= limit:  # No token is shorter than a byte.
            return len(texts)
        if len(texts[0]) > limit * _BYTES_PER_TOKEN_AT_MOST:
            return 0
        return await self.count_within_limit(texts, as_lines, limit).addTimeout(tokens.TIMEOUT_SECONDS, self.clock)
