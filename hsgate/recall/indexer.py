"""The banks' indexes: their shares of memory, their updates, and the embedding of their statements."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from math import inf
from sqlite3 import Connection
from typing import TypeVar

from twisted.internet.defer import Deferred, DeferredLock
from twisted.internet.task import deferLater

from hsgate.core import Component
from hsgate.hindsight import tokens
from hsgate.locks import Locks
from hsgate.recall import bank_index
from hsgate.recall.bank_index import BankIndex
from hsgate.recall.meaning import Embedder, ModelSource, NoModel
from hsgate.recall.query import Query
from hsgate.telemetry import logs

T = TypeVar("T")
Key = tuple[str, str]
"""A bank and a caller."""

MODEL_KEPT_SECONDS = 300
"""For how long the embedding model stays in memory after the queue has emptied."""
_TRY_MODEL_AGAIN_SECONDS = 3600
_BYTES_FOR_ALL = 12 * bank_index.SEARCHABLE_BYTES
_BYTES_BEFORE_A_RECALL = 1_000_000
_VECTORS_FOR_ALL, _VECTORS_FOR_ONE = 32_768, 4096
_STATEMENTS_AT_ONCE = 32
_BURST_SECONDS = 0.2
"""Changes that follow so closely are a burst, during which the CPU is left to them."""
_REST_IN_A_BURST = 30  # Times the length of the last step.


@dataclass(kw_only=True, eq=False)
class Indexer(Component):
    """Lends `Recall` a bank's index, which it first brings up to date for as long as the recall can wait.

    What is left of an update, and all embedding, is done in the background, in one thread. No index is dropped for
    room, which would have it built again at its next recall. The largest shrink instead.
    """

    models: ModelSource
    large_retains: DeferredLock
    """Held while a large retain is in memory. Background work waits for it, so that their peaks do not add up."""
    embedder: Embedder | None = None
    wake: Callable[[], None] = lambda: None
    wake_model: Callable[[], None] = lambda: None
    _is_fetched: bool = False
    _problem: str | None = None
    """Why the model could not be fetched or loaded."""
    _try_model_at: float = -inf
    _indexes: dict[Key, BankIndex] = field(default_factory=dict)
    _recalled: set[Key] = field(default_factory=set)
    _stale: dict[Key, None] = field(default_factory=dict)
    _changed_at: float = -inf
    _has_word_lists: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._using = Locks(self.clock)
        self._loading_word_lists = DeferredLock()

    @property
    def finds_by_meaning(self) -> bool:
        """Whether the embedding model is loaded, or is ready to be loaded for the first write."""
        is_ready = self._is_fetched and not (self._problem or self.database.banks_with_writes)
        return is_ready or self.embedder is not None

    @property
    def why_not_by_meaning(self) -> str | None:
        if self.finds_by_meaning or not self.settings().recall_queued:
            return None
        if not self.settings().embedding_model:
            return "`embedding_model` is none"
        return f"the embedding model is missing: {self._problem}" if self._problem else "the embedding model is loading"

    @property
    def exceeded_bytes(self) -> int | None:
        """The least room of any bank in which a recall has found more text than that."""
        recalled = (index for key, index in self._indexes.items() if key in self._recalled and self._is_queued(key))
        return min((index.room for index in recalled if index.is_full), default=None)

    def free_memory(self) -> None:
        self._indexes = {key: index for key, index in self._indexes.items() if self._is_queued(key)}
        self._recalled &= self._indexes.keys()

    # For a recall.

    async def load_word_lists(self) -> None:
        """Load what every search needs. It takes a second and 60 MB, once."""

        def load() -> None:
            Query.of("What happened yesterday?").asked_at(datetime.now(UTC))
            tokens.count([])

        if not self._has_word_lists:
            async with self._loading_word_lists:
                if not self._has_word_lists:
                    await self.offload(load)
                    self._has_word_lists = True

    def read(self, key: Key, read: Callable[[Connection, BankIndex], T], is_late: Callable[[], bool]) -> Deferred[T]:
        """Call `read` in a thread, once the index is up to date or the recall is late. Cancelling stops no update."""
        result: Deferred[T] = Deferred()
        Deferred.fromCoroutine(self._read(key, read, is_late)).addBoth(result.callback)
        return result

    async def _read(self, key: Key, read: Callable[[Connection, BankIndex], T], is_late: Callable[[], bool]) -> T:
        async with self._using(key):
            self._recalled.add(key)
            while True:
                if found := await self._step(key, read, even_if_behind=is_late()):
                    return found[0]

    # In the background.

    async def keep_model(self) -> None:
        """Fetch the embedding model if it is missing, and hold it in memory only while writes are queued."""
        settings, now = self.settings(), self.clock.seconds()
        if settings.recall_queued and self.database.banks_with_writes:
            async with self.large_retains:
                await self.load_word_lists()  # A recall waits for these, and not for the model, so they come first.
        if not self.database.banks_with_writes and now >= self._changed_at + MODEL_KEPT_SECONDS:
            self.embedder = None
        if settings.embedding_model and settings.recall_queued and not self.embedder and now >= self._try_model_at:
            try:
                await self._load_model(settings.embedding_model)
            except NoModel as problem:
                self._problem, self._try_model_at = str(problem), now + _TRY_MODEL_AGAIN_SECONDS
                logs.warn("no_embedding_model", cause=self._problem)

    async def _load_model(self, name: str) -> None:
        await self.models.fetch(name)
        self._is_fetched, self._problem = True, None
        if self.database.banks_with_writes:
            async with self.large_retains:
                self.embedder = await self.models.load(name)
            logs.info("embedding_model_ready")
            banks = self.database.banks_with_writes
            self._note_stale([(bank, caller) for caller in banks for bank in banks[caller]])

    def note_change(self, bank: str, caller: str) -> None:
        """Have a bank's new statements embedded, and the vectors of those that have left the queue dropped."""
        self._changed_at = self.clock.seconds()
        if self.embedder:
            self._note_stale([(bank, caller)])
        elif self._is_fetched and not self._problem:
            self.wake_model()

    async def run(self) -> None:
        """Give each stale bank one step in turn, until none is stale."""
        while self._stale:
            del self._stale[key := next(iter(self._stale))]
            began = self.clock.seconds()
            if self.settings().recall_queued and self._is_queued(key) and not await self._catch_up(key):
                self._stale[key] = None
            if (now := self.clock.seconds()) < self._changed_at + _BURST_SECONDS:
                await deferLater(self.clock, min(max(_REST_IN_A_BURST * (now - began), _BURST_SECONDS), 1))

    async def _catch_up(self, key: Key) -> bool:
        """Take one step of a bank's update or embedding. Returns whether there was nothing left to do."""
        embedder, most = self.embedder, _STATEMENTS_AT_ONCE if self.embedder else 0
        async with self.large_retains, self._using(key):
            found = await self._step(key, lambda _, index: index.statements_to_embed(most))
        if embedder and found and (texts := found[0]):
            vectors = await self.offload(lambda: {text: embedder.embed(text) for text in texts})
            async with self._using(key):
                await self._step(key, lambda _, index: index.turns.add_vectors(vectors))
        return found == [[]]

    def _note_stale(self, keys: list[Key]) -> None:
        self._stale |= dict.fromkeys(keys)
        self.wake()

    # For both.

    async def _step(
        self, key: Key, read: Callable[[Connection, BankIndex], T], *, even_if_behind: bool = False
    ) -> list[T]:
        """Take one step of an update. The list has what `read` returns, or is empty if the index is still behind."""
        index = self._indexes[key] = self._indexes.get(key) or BankIndex(*key)
        state = bank_index.IndexGoal(self.database.changes, self.database.newest_write, *self._room_for(key))

        def step(db: Connection) -> list[T]:
            index.step(db, state)
            return [read(db, index)] if index.is_current or even_if_behind else []

        try:
            found = await self.database.scan(step)
        except BaseException:
            self._indexes.pop(key, None)  # It may be half updated.
            raise
        if found and not index.is_current:
            self._note_stale([key])
        return found

    def _room_for(self, key: Key) -> tuple[int, int]:
        """An index's room for bytes of text, and for vectors."""

        def most_bytes(key: Key) -> int:
            most = bank_index.SEARCHABLE_BYTES
            return most if key in self._recalled else min(most, _BYTES_BEFORE_A_RECALL)

        indexes = self._indexes.items()
        text = [most_bytes(each) if index.is_full else index.size for each, index in indexes]
        statements = [min(index.turns.statements, _VECTORS_FOR_ONE) for _, index in indexes]
        return (
            fair_share(text, _BYTES_FOR_ALL, most_bytes(key)),
            fair_share(statements, _VECTORS_FOR_ALL, _VECTORS_FOR_ONE),
        )

    def _is_queued(self, key: Key) -> bool:
        bank, caller = key
        return self.database.has_writes(caller, bank)


def fair_share(needs: Sequence[int], total: int, most: int) -> int:
    """The most that any one may have, so that all fit. Those that need less leave the rest to the others."""
    for number, need in enumerate(sorted(needs)):
        if need > (share := total // (len(needs) - number)):
            return min(share, most)
        total -= need
    return most
