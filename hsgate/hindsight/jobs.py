"""Hindsight's three background jobs, each of which can be given its own address for the model."""

from enum import StrEnum, auto


class ModelJob(StrEnum):
    RETAIN = auto()
    CONSOLIDATION = auto()
    REFRESH = auto()

    @property
    def base_url_variable(self) -> str:
        return f"{_PREFIXES[self]}_LLM_BASE_URL"

    @property
    def call_timeout_variable(self) -> str:
        return f"{_PREFIXES[self]}_LLM_TIMEOUT"

    @property
    def operation_timeout_variable(self) -> str:
        return "HINDSIGHT_API_REFLECT_WALL_TIMEOUT" if self is ModelJob.REFRESH else f"{_PREFIXES[self]}_WALL_TIMEOUT"


_PREFIXES = {
    ModelJob.RETAIN: "HINDSIGHT_API_RETAIN",
    ModelJob.CONSOLIDATION: "HINDSIGHT_API_CONSOLIDATION",
    ModelJob.REFRESH: "HINDSIGHT_API_MENTAL_MODEL_REFRESH",
}

# Hindsight's defaults.
CALL_TIMEOUT = 120
OPERATION_TIMEOUTS = {ModelJob.RETAIN: 3600, ModelJob.CONSOLIDATION: 7200, ModelJob.REFRESH: 300}
