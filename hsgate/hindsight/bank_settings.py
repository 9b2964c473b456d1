"""The settings of a bank that change what a retain means, or what follows it."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import lru_cache

from hsgate.queue.model import Json

_DEFAULT_CHUNK_SIZE = 3000
_STRENGTH = {"allow": 0, "redact": 1, "block": 2}
PROTECTIVE_KEYS = ("memory_defense", "store_document_text", "retain_strategies", "retain_default_strategy")


@dataclass(frozen=True, slots=True)
class Protection:
    """What Hindsight does to a text before it keeps it. The defaults are Hindsight's."""

    stores_text: bool = True
    screens_secrets: bool = False
    """Whether it redacts or blocks secrets, so that the text that was sent is not what it would show."""
    blocks_secrets: bool = False
    defense: Json | None = None
    """The whole policy, if it screens, so that any change to that shows."""

    @staticmethod
    def of(config: Json) -> "Protection":
        defense = _as_object(config.get("memory_defense"))
        rules = defense.get("rules") if defense.get("enabled") else None
        actions = [_as_object(rule).get("action") for rule in rules] if isinstance(rules, list) else []
        screens = any(action != "allow" for action in actions)
        return Protection(
            stores_text=config.get("store_document_text") is not False,
            screens_secrets=screens,
            blocks_secrets="block" in actions,
            defense=defense if screens else None,
        )

    @property
    def shows_text(self) -> bool:
        return self.stores_text and not self.screens_secrets

    @staticmethod
    def strictest(each: Iterable["Protection"]) -> "Protection":
        """The protection of a document whose writes have these."""
        every = list(each)
        return Protection(
            stores_text=all(one.stores_text for one in every),
            screens_secrets=any(one.screens_secrets for one in every),
            blocks_secrets=any(one.blocks_secrets for one in every),
        )

    def covers(self, other: "Protection") -> bool:
        """Whether it is known to keep back all that `other` does."""
        own, wanted = _actions(self.defense), _actions(other.defense)
        screens_as_much = all(own.get(rule, 0) >= strength for rule, strength in wanted.items())
        return screens_as_much and (other.stores_text or not self.stores_text)


@dataclass(frozen=True, slots=True)
class Protections:
    """A bank's protection for each retain strategy. Two banks that treat every item alike compare equal."""

    of_bank: Protection = Protection()
    """The protection of an item whose strategy is not in `by_strategy`."""
    by_strategy: Mapping[str | None, Protection] = field(default_factory=dict)
    """The protections that differ from the bank's. None stands for an item that names no strategy."""

    @staticmethod
    def of(config: Json) -> "Protections":
        of_bank = Protection.of(config)
        by_strategy: dict[str | None, Protection] = {}
        for name, overrides in _as_object(config.get("retain_strategies")).items():
            if (protection := Protection.of(config | _as_object(overrides))) != of_bank:
                by_strategy[name] = protection
                if name == config.get("retain_default_strategy"):
                    by_strategy[None] = protection
        return Protections(of_bank, by_strategy)

    def for_strategy(self, strategy: str | None) -> Protection:
        return self.by_strategy.get(strategy or None, self.of_bank)

    def as_text(self) -> str:
        """The form in which a write keeps them."""
        if self == Protections():
            return ""
        return json.dumps([asdict(self.of_bank), [(name, asdict(each)) for name, each in self.by_strategy.items()]])

    @staticmethod
    @lru_cache(maxsize=256)
    def of_write(text: str | None) -> "Protections":
        """The protections that a write keeps. One that has none on record has only its bank's present ones."""
        if not text:
            return Protections()
        of_bank, by_strategy = json.loads(text)
        return Protections(Protection(**of_bank), {name: Protection(**each) for name, each in by_strategy})


@dataclass(frozen=True, slots=True)
class BankSettings:
    """The settings that the gate heeds, with Hindsight's defaults."""

    zone: str = "UTC"
    protections: Protections = field(default_factory=Protections)
    chunk_size: int = _DEFAULT_CHUNK_SIZE
    """The smallest chunk size under any strategy, in characters."""
    keeps_observations: bool = True
    consolidates_by_itself: bool | None = None
    """Whether Hindsight consolidates after each retain, or None where it does not say."""
    label_tags: frozenset[str] = frozenset()
    """The keys of the entity labels that extraction turns into tags, under any strategy."""
    always_extracts: bool = True
    """Whether every strategy calls the model. In `chunks` mode, the text itself is the fact."""
    protective_config: Json = field(default_factory=dict)
    """The settings from which `protections` come."""

    def updated(self, updates: Json) -> "BankSettings":
        """The settings after protective updates. A reset keeps the old value, since the server's own is hidden."""
        config = self.protective_config | {key: value for key, value in updates.items() if value is not None}
        return replace(self, protections=Protections.of(config), protective_config=config)

    @staticmethod
    def of(config_reply: Json) -> "BankSettings":
        config = config_reply.get("config") or {}
        strategies = [_as_object(each) for each in _as_object(config.get("retain_strategies")).values()]
        chunk_size = config.get("retain_chunk_size") or _DEFAULT_CHUNK_SIZE
        return BankSettings(
            zone=config.get("default_timezone") or "UTC",
            protections=Protections.of(config),
            chunk_size=min(each.get("retain_chunk_size") or chunk_size for each in [config, *strategies]),
            keeps_observations=config.get("enable_observations") is not False,
            consolidates_by_itself=config.get("enable_auto_consolidation"),
            label_tags=frozenset().union(*map(_label_tags, [config, *strategies])),
            always_extracts=all(each.get("retain_extraction_mode") != "chunks" for each in [config, *strategies]),
            protective_config=protective(config),
        )


UNREADABLE = BankSettings(
    protections=Protections(Protection(screens_secrets=True)), chunk_size=0, always_extracts=False
)
"""The cautious settings that stand in for those which the gate has not been able to read."""


def protective(updates: object) -> Json:
    """Those of a client's updates that bear on protections. Hindsight also takes a key as its environment variable."""
    named = {key.removeprefix("HINDSIGHT_API_").lower(): value for key, value in _as_object(updates).items()}
    return {key: value for key, value in named.items() if key in PROTECTIVE_KEYS}


def changes_protections(config_reply: Json, updates: Json) -> bool:
    """Whether the updates may change protections. None lets the server's own value, which is hidden, take over."""
    config, overrides = config_reply.get("config") or {}, config_reply.get("overrides") or {}
    effective = {key: value for key, value in updates.items() if value is not None or overrides.get(key) is not None}
    if effective.get("store_document_text", True) is None:
        return True
    return Protections.of(config | effective) != Protections.of(config)


def _actions(defense: Json | None) -> dict[str, int]:
    """The strength of the action for each detector. Hindsight heeds the first rule that names it."""
    rules = [_as_object(rule) for rule in (defense or {}).get("rules", ())]
    return {str(rule.get("on")): _STRENGTH.get(rule.get("action", ""), 1) for rule in reversed(rules)}


def _as_object(value: object) -> Json:
    return value if isinstance(value, dict) else {}


def _label_tags(config: Json) -> set[str]:
    labels = config.get("entity_labels") or []
    groups = labels.get("attributes") or [] if isinstance(labels, dict) else labels
    return {group["key"].lower() for group in groups if group.get("tag") and group.get("key")}
