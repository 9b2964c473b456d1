"""What the tests of a bank share."""


def shown(h, name, **kwargs):
    return h.document("GET", name, **kwargs).json().get("original_text")


def listed(h, query=""):
    page = h.bank("GET", f"/documents?{query}").json()
    return [row["id"] for row in page["items"]], page["total"]


def start(h, delay=100):
    h.hindsight.delay = delay
    h.admin("flush")
    h.run(2)
