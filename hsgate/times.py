"""Between seconds since the epoch, which the gate counts in, and ISO 8601."""

from datetime import UTC, datetime, tzinfo

DAY = 86400


def iso(moment: float, zone: tzinfo = UTC) -> str:
    return datetime.fromtimestamp(moment, zone).isoformat()


def epoch(text: str) -> float:
    """Epoch seconds for an ISO 8601 time. As in Hindsight, one with no offset is UTC."""
    moment = datetime.fromisoformat(text)
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
