"""A seeded day of memory traffic, in the shapes that real clients send."""

import json
import random

from hsgate.queue.text import appended

WORDS = """the a we should move deploy garden budget review meeting train server backup friday kitchen because after
    report invoice sister bicycle library window recipe doctor plan fix test release notes about with
    tomorrow""".split()  # noqa: SIM905


def sentence(chance, size):
    return " ".join(chance.choices(WORDS, k=size // 7)).capitalize() + "."


def day(seed=0):
    """The day's retains in order, each as its bank and its one item."""
    chance = random.Random(seed)

    def turn():
        return [
            {"role": role, "content": sentence(chance, chance.randrange(60, 400))} for role in ("user", "assistant")
        ]

    def appends(bank, name, write):
        item = {"document_id": name, "update_mode": "append", "tags": [name]}
        return [(bank, item | {"content": write(turn()), "metadata": {"turn": str(n)}}) for n in range(20)]

    def session(bank, name):
        turns = [f"{said['role']}: {said['content']}" for _ in range(20) for said in turn()]
        return [(bank, {"document_id": name, "content": "\n".join(turns[: 2 * n + 2])}) for n in range(20)]

    streams = [
        appends("assistant", "chat-json", json.dumps),
        appends("assistant", "chat-nested", lambda said: json.dumps([said])),
        appends("coding", "chat-lines", lambda said: "\n".join(map(json.dumps, said))),
        session("coding", "session"),
        [("assistant", {"content": sentence(chance, 300)}) for _ in range(12)],
        [("notes", {"document_id": f"Vault/Note {n % 4}.md", "content": sentence(chance, 1200)}) for n in range(8)],
    ]
    order = [stream for stream in streams for _ in stream]
    chance.shuffle(order)
    return [stream.pop(0) for stream in order]


def final_documents(traffic):
    """The least that could have been sent: each document once, as it ends up."""
    documents = {}
    for number, (bank, item) in enumerate(traffic):
        key = bank, item.get("document_id", number)
        before = documents[key][1]["content"] if key in documents and item.get("update_mode") else None
        documents[key] = bank, item | {"content": appended(before, [item["content"]]), "update_mode": "replace"}
    return list(documents.values())
