"""Numbers, times and names as a person reads them."""

from datetime import datetime, tzinfo

from hsgate.times import DAY


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def verb(number: int, singular: str, plural: str) -> str:
    return singular if number == 1 else plural


def duration(seconds: float) -> str:
    for unit, length in (("d", DAY), ("h", 3600), ("min", 60)):
        if seconds >= length:
            return f"{round(seconds / length, 1):g} {unit}"
    return f"{seconds:.0f} s" if seconds >= 1 else "under 1 s"


def size(number: float) -> str:
    for unit, length in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if number >= length:
            return f"{number / length:.1f} {unit}"
    return f"{number:.0f} B"


def moment(at: float, zone: tzinfo | None = None) -> str:
    """A day and a time, in `zone` or else in the machine's."""
    local = datetime.fromtimestamp(at + 0.5).astimezone(zone)  # Sums of times fall a hair short of the minute.
    return f"{local:%a} {local.day} {local:%b %H:%M %Z}"


def day(at: float, zone: tzinfo) -> str:
    local = datetime.fromtimestamp(at, zone)
    return f"{local:%a} {local.day} {local:%b}"


def place(bank: str, documents: list[str]) -> str:
    return "/".join([bank, *documents[:1]]) + (f" and {len(documents) - 1:,} more" if documents[1:] else "")


def printable(value: object) -> str:
    """Text that is safe for a terminal. Ids, errors and keys come from outside, and must not move the cursor."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(value))
