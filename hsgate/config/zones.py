"""A time zone, as people write one."""

import re
from datetime import timedelta, timezone, tzinfo
from zoneinfo import ZoneInfo, available_timezones

_OFFSET = re.compile(r"(?:UTC|GMT)? ?([+-])(0?[0-9]|1[0-4])(?::?([0-5][0-9]))?", re.IGNORECASE)


def zone_named(name: str) -> tzinfo:
    """The zone for an IANA name or an everyday offset: `UTC+8` is ahead, though IANA's `Etc/GMT+8` is behind."""
    if offset := _OFFSET.fullmatch(name.replace("\N{MINUS SIGN}", "-")):
        ahead = timedelta(hours=int(offset[2]), minutes=int(offset[3] or 0))
        return timezone(ahead if offset[1] == "+" else -ahead)
    try:
        return ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise ValueError(f"write an IANA time zone {_hint(name)}") from None


def _hint(name: str) -> str:
    """Advice for an unknown zone. It names one only for the same city: Beirut is spelt like Beijing, and hours off."""
    places = [zone for zone in available_timezones() if not zone.startswith(("Etc/", "posix/", "right/"))]
    same = [zone for zone in places if _plain(zone) == _plain(name)]
    same = same or [zone for zone in places if _plain(zone).endswith(f"/{_plain(name)}")]
    if len(same) == 1:
        return f"such as {same[0]}"
    return "as Area/City, out of those that `timedatectl list-timezones` shows, or an offset such as UTC+8"


def _plain(name: str) -> str:
    return name.strip().lower().replace(" ", "_")
