"""Who sent a request, as far as Hindsight can tell."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache

HeaderPairs = tuple[tuple[str, str], ...]


@dataclass(frozen=True, slots=True)
class Caller:
    """`id` compares callers and may be kept. `headers` are the credentials as sent, and go with the write."""

    id: str
    headers: HeaderPairs = field(repr=False, compare=False)

    @staticmethod
    def of(headers: Iterable[tuple[str, str]]) -> "Caller":
        """From `authorization` and the identity headers, with their names in lower case."""
        return _caller(tuple(headers))

    def with_key(self, key: str) -> "Caller":
        others = [header for header in self.headers if header[0] != "authorization"]
        return Caller.of([("authorization", f"Bearer {_bare(key)}"), *others])


@lru_cache(maxsize=256)
def _caller(headers: HeaderPairs) -> Caller:
    identity = [(name, _bare(value) if name == "authorization" else value) for name, value in headers]
    identity.sort(key=lambda header: header[0])
    return Caller(hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:32], headers)


def _bare(authorization: str) -> str:
    return (authorization[7:] if authorization.lower().startswith("bearer ") else authorization).strip()


ANYONE = Caller.of([]).id
"""The id of every caller, where Hindsight tells none apart."""
