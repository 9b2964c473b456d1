"""Retain bodies and Hindsight's answer to each. The end-to-end suite checks them against the real one."""

ID = "8c0d5f3e-6a55-4c4e-9a53-0f4f1f0b7a11"


def one(**item):
    return {"items": [{"content": "text", **item}], "async": True}


REFUSED = [
    (b"", 422),
    (b"{", 422),
    (b"[]", 422),
    (b"null", 422),
    (b"\xff\xff\xff", 400),
    ({}, 422),
    ({"items": {}}, 422),
    ({"items": ["text"]}, 422),
    ({"items": [{}]}, 422),
    (one(content=" \n"), 422),
    (one(content=5), 422),
    (one(content=[]), 422),
    (one(content=[{"type": "video"}]), 422),
    (one(content=[{"type": "image", "source": {"media_type": "image/png", "data": "!"}}]), 400),
    (one(metadata={"n": 1}), 422),
    (one(document_id=5), 422),
    (one(context=5), 422),
    (one(timestamp="yesterday"), 422),
    (one(timestamp=1700000000), 422),
    (one(timestamp="0001-01-01T00:00:00"), 422),
    (one(update_mode="merge"), 422),
    (one(tags=[1]), 422),
    (one(tags="[1]"), 422),
    (one(entities=[{"type": "PERSON"}]), 422),
    (one(resolve_entities=None), 422),
    (one(observation_scopes="every"), 422),
    (one() | {"async": "maybe"}, 422),
    (one() | {"async": None}, 422),
    (one() | {"operation_id": "7"}, 422),
    (one() | {"document_tags": "a"}, 422),
    (one(update_mode="append"), 400),
    (one(update_mode="append", document_id=""), 400),
    ({"items": [{"content": "a", "document_id": "d"}] * 2, "async": True}, 400),
    ({"items": [{"content": "a", "strategy": "s"}, {"content": "b"}], "async": True, "operation_id": ID}, 400),
    ({"items": [], "async": True, "operation_id": ID}, 400),
]

ACCEPTED = [
    {"items": []},
    b'\xef\xbb\xbf{"items": [{"content": "text"}],\r\n "async": true}',
    '{"items": [{"content": "text"}], "async": true}'.encode("utf-16"),
    one() | {"async": "true"},
    one() | {"async": 1},
    one(unknown={"a": None}) | {"other": 1},
    one(tags='["a", "b"]'),
    one(tags="a"),
    one(document_id=""),
    one(timestamp=""),
    one(timestamp="UNSET"),
    one(timestamp="2024-01-15"),
    one(content="a\x00b\ud800"),
    one(content="\x00"),
    one(content=[{"type": "text", "text": "a"}]),
    one(context=None, metadata=None, tags=None, entities=None, update_mode=None),
    one(observation_scopes=[["a"], ["a", "b"]]),
    {"items": [{"content": "a", "strategy": "s"}, {"content": "b"}], "async": True},
    {"items": [{"content": "a", "document_id": "d"}] * 2},
]
