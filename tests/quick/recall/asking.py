"""What the recall tests share."""


def recall(h, query, key=None, bank="b", **request):
    return h.bank("POST", "/memories/recall", {"query": query, **request}, key=key, bank=bank)


def found(h, query, **request):
    """The text of each passage, after its date."""
    return [undated(result) for result in recall(h, query, **request).json()["results"] if result.get("queued")]


def shown(h, query, **request):
    return [undated(result) for result in recall(h, query, **request).json()["results"]]


def undated(result):
    return result["text"].removeprefix(f"{(result.get('mentioned_at') or '')[:10]} ")


def stored(h, *facts):
    """The fake gives every fact of the bank, in this order, whatever is asked."""
    h.hindsight.banks["b"] = {f"fact-{number}": {"original_text": fact} for number, fact in enumerate(facts)}
