"""A bare MCP client with a session, for tests that mix tool calls with REST or look at the wire."""

import json

from testkit.bank import Bank


class Mcp:
    def __init__(self, bank: Bank, path=None, **headers):
        self.http, self.path = bank.http, path or f"/mcp/{bank.name}/"
        self.headers = bank.headers | {name.replace("_", "-"): value for name, value in headers.items()}
        hello = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "test", "version": "0"}}
        if session := self.post("initialize", hello).headers.get("mcp-session-id"):
            self.headers["mcp-session-id"] = session
            self.http.post(
                self.path, json={"jsonrpc": "2.0", "method": "notifications/initialized"}, headers=self.headers
            )

    def post(self, method, params):
        message = {"jsonrpc": "2.0", "id": 7, "method": method, "params": params}
        return self.http.post(self.path, json=message, headers=self.headers)

    def result(self, method, **params):
        text = self.post(method, params).raise_for_status().text
        return json.loads(text if text.startswith("{") else text.rpartition("\ndata: ")[2])["result"]

    def __call__(self, tool, **arguments):
        """What the tool returned, or the text of its error."""
        result = self.result("tools/call", name=tool, arguments=arguments)
        text = result["content"][0]["text"]
        return text if result["isError"] else json.loads(text)
