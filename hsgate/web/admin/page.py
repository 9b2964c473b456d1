"""The operator's page. Its files hold no data; its script asks the admin API, with the token."""

from importlib.resources import files

from twisted.web.http_headers import Headers

from hsgate.hindsight.http import Reply
from hsgate.web.admin.endpoints import Endpoint
from hsgate.web.site import GateRequest

_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; frame-ancestors 'none'"
)


def endpoints() -> dict[str, Endpoint]:
    async def to_the_folder(request: GateRequest) -> Reply:
        return Reply(308, b"", Headers({"location": ["admin/"]}))

    return {
        "GET /admin": to_the_folder,
        "GET /admin/": _file("index.html", "text/html"),
        "GET /admin/page.css": _file("page.css", "text/css"),
        "GET /admin/page.js": _file("page.js", "text/javascript"),
    }


def _file(name: str, media_type: str) -> Endpoint:
    headers = Headers({"content-type": [f"{media_type}; charset=utf-8"], "content-security-policy": [_POLICY]})
    reply = Reply(200, files("hsgate.web.admin").joinpath("static", name).read_bytes(), headers)

    async def serve(request: GateRequest) -> Reply:
        return reply

    return serve
