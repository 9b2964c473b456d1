"""Errors that every package may meet."""


class GateError(Exception):
    """A request that the gate will not carry out, with the status and `detail` that Hindsight would give."""

    def __init__(self, status: int, detail: object, retry_after: int | None = None) -> None:
        super().__init__(status)
        self.status = status
        self.detail = detail
        self.retry_after = retry_after


class Outage(Exception):
    """A server that the gate depends on gave no usable answer. The work is to be tried again later."""


class StoreUnavailable(GateError):
    """The queue cannot be read or written. Nothing was changed."""

    def __init__(self) -> None:
        super().__init__(503, "hsgate cannot use its queue: the disk is full or failing.", 60)


class QueueFull(GateError):
    def __init__(self) -> None:
        super().__init__(503, "hsgate's queue or its disk is full. Nothing was stored.", 60)
