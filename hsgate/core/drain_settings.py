"""The `drain` section of the configuration. `config.yaml` explains each key."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

_TEN_YEARS = 10 * 365 * 86400
_LONGEST_RETRY_WAIT = 3600

Seconds = Annotated[float, Field(ge=0, le=_TEN_YEARS)]
PositiveSeconds = Annotated[float, Field(gt=0, le=_TEN_YEARS)]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)


class DrainSettings(Section):
    batch_seconds: Seconds = 60
    spacing_seconds: Seconds = 1
    submit_timeout_seconds: PositiveSeconds = 30
    op_poll_interval_seconds: PositiveSeconds = 1
    op_deadline_seconds: PositiveSeconds = 3600
    follow_on_deadline_seconds: Seconds = 1800
    poll_interval_seconds: PositiveSeconds = 5
    retry_backoff_seconds: PositiveSeconds = 60
    max_attempts: int = Field(default=5, ge=1)
    max_append_tokens: int = Field(default=10_000, ge=1)
    consolidate: bool = False
    quiet_seconds: Seconds = 30
    idle_seconds: PositiveSeconds | None = None
    settle_seconds: Seconds = 300
    max_age_seconds: PositiveSeconds | None = None

    def poll_wait(self, elapsed: float) -> float:
        """Short at first, so that a short operation does not cost a whole interval."""
        return min(max(elapsed / 4, self.op_poll_interval_seconds / 16), self.op_poll_interval_seconds)

    def retry_wait(self, failures: int) -> float:
        """How long a document waits after its nth failure in a row."""
        return _doubling(self.retry_backoff_seconds, failures, max(self.retry_backoff_seconds, _LONGEST_RETRY_WAIT))

    def outage_wait(self, failures: int) -> float:
        """How long the whole drain waits after Hindsight's nth failure in a row."""
        return _doubling(1, failures, self.retry_backoff_seconds)


def _doubling(first: float, count: int, most: float) -> float:
    return min(first * 2.0 ** min(count - 1, 40), most)
