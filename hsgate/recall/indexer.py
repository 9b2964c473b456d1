"""Embedding queued statements in the background, so that no retain and no recall waits for it."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from math import inf

from twisted.internet.task import deferLater

from hsgate.core import Component
from hsgate.recall.indexes import Indexes, Key
from hsgate.recall.meaning import Embedder, NoModel
from hsgate.telemetry import logs

LoadEmbedder = Callable[[str], Awaitable[Embedder]]
_STATEMENTS_AT_ONCE = 32
_BURST_SECONDS = 0.2
"""Changes that follow so closely are a burst, during which the CPU is left to them."""
_REST_IN_A_BURST = 10  # Times the length of the last step.


@dataclass(kw_only=True, eq=False)
class Indexer(Component):
    indexes: Indexes
    load_embedder: LoadEmbedder
    embedder: Embedder | None = None
    problem: str | None = None
    """Why there is no model. None while it is being fetched, too."""
    wake: Callable[[], None] = lambda: None
    _stale: dict[Key, None] = field(default_factory=dict)
    _changed_at: float = -inf

    @property
    def why_not_by_meaning(self) -> str | None:
        if self.embedder or not self.settings().recall_queued:
            return None
        if not self.settings().embedding_model:
            return "`embedding_model` is none"
        return f"the embedding model is missing: {self.problem}" if self.problem else "the embedding model is loading"

    async def load_model(self) -> None:
        if (name := self.settings().embedding_model) and self.settings().recall_queued and not self.embedder:
            try:
                self.embedder, self.problem = await self.load_embedder(name), None
            except NoModel as problem:
                self.problem = str(problem)
                logs.warn("no_embedding_model", cause=self.problem)
                return
            logs.info("embedding_model_ready")
            self._note([(bank, caller) for caller, banks in self.database.banks_with_writes.items() for bank in banks])

    def note_change(self, bank: str, caller: str) -> None:
        """Have a bank's new statements embedded, and the vectors of those that have left the queue dropped."""
        self._changed_at = self.clock.seconds()
        self._note([(bank, caller)])

    async def run(self) -> None:
        """Give each stale bank one step in turn, until none is stale."""
        while self._stale and self.embedder:
            del self._stale[key := next(iter(self._stale))]
            began = self.clock.seconds()
            if await self._step(key, self.embedder):
                self._stale[key] = None
            if (now := self.clock.seconds()) < self._changed_at + _BURST_SECONDS:
                await deferLater(self.clock, min(max(_REST_IN_A_BURST * (now - began), _BURST_SECONDS), 1))

    async def _step(self, key: Key, embedder: Embedder) -> bool:
        """Whether there is more to do."""
        if not (self.settings().recall_queued and self.database.has_writes(key[1], key[0])):
            return False
        texts = await self.indexes.prepare(key, lambda index: index.statements_to_embed(_STATEMENTS_AT_ONCE))
        if texts:
            vectors = await self.offload(lambda: {text: embedder.embed(text) for text in texts})
            await self.indexes.prepare(key, lambda index: index.add_vectors(vectors))
        return texts is None or bool(texts)

    def _note(self, keys: list[Key]) -> None:
        if self.embedder and keys:
            self._stale |= dict.fromkeys(keys)
            self.wake()
