"""The settings of a bank that change what a retain means, or what follows it."""

from dataclasses import dataclass

from hsgate.queue.model import Json


@dataclass(frozen=True, slots=True)
class BankSettings:
    """The defaults are Hindsight's."""

    zone: str = "UTC"
    stores_text: bool = True
    screens_secrets: bool = False
    """It redacts or blocks them, so the text that was sent is not what it would show."""
    blocks_secrets: bool = False
    keeps_observations: bool = True
    consolidates_by_itself: bool | None = None
    """None where Hindsight does not say."""
    label_tags: frozenset[str] = frozenset()
    """The keys of the entity labels that extraction turns into tags, under any strategy."""

    @staticmethod
    def of(config_reply: Json) -> "BankSettings":
        config = config_reply.get("config") or {}
        defense = config.get("memory_defense") or {}
        actions = {rule.get("action") for rule in defense.get("rules") or ()} if defense.get("enabled") else set()
        return BankSettings(
            zone=config.get("default_timezone") or "UTC",
            stores_text=config.get("store_document_text") is not False,
            screens_secrets=bool(actions - {"allow"}),
            blocks_secrets="block" in actions,
            keeps_observations=config.get("enable_observations") is not False,
            consolidates_by_itself=config.get("enable_auto_consolidation"),
            label_tags=frozenset().union(
                *map(_label_tags, [config, *(config.get("retain_strategies") or {}).values()])
            ),
        )


UNREADABLE = BankSettings(screens_secrets=True)
"""For a bank whose settings the gate has not been able to read."""


def _label_tags(config: Json) -> set[str]:
    labels = config.get("entity_labels") or []
    groups = labels.get("attributes") or [] if isinstance(labels, dict) else labels
    return {group["key"].lower() for group in groups if group.get("tag") and group.get("key")}
