"""Sends each request to whatever answers it: the gate's own routes, the pipeline or the relay."""

from collections.abc import Mapping
from dataclasses import dataclass
from urllib.parse import unquote_to_bytes

from twisted.internet.defer import CancelledError, Deferred
from twisted.web.resource import IResource

from hsgate.core import Component
from hsgate.hindsight.http import LOOP_DETECTED, VIA
from hsgate.hindsight.keys import Keys
from hsgate.hindsight.monitor import Monitor
from hsgate.hindsight.routes import UNKNOWN, Action, Target, find_target
from hsgate.web.api_call import ApiCall
from hsgate.web.event_stream import EventStream
from hsgate.web.exchange import json_reply, reply_to_error, send
from hsgate.web.mcp_call import McpCall, read_tool_call, target_of
from hsgate.web.mcp_tools import OfferedTools
from hsgate.web.pipeline import Pipeline
from hsgate.web.recorder import Recorder
from hsgate.web.relay import Relay
from hsgate.web.rest_call import RestCall
from hsgate.web.server import GateRequest

_LOOP = "hsgate's `hindsight_base_url` leads to an hsgate, and not to Hindsight."
_LARGEST_OWN_BODY = 64 << 10


@dataclass(kw_only=True, eq=False)
class Router(Component):
    """The entry point for every request. `GateSite` calls `handle` once the request's body has arrived."""

    own: Mapping[Action, IResource]
    pipeline: Pipeline
    relay: Relay
    recorder: Recorder
    keys: Keys
    offered_tools: OfferedTools
    monitor: Monitor

    def largest_body(self, method: bytes, uri: bytes) -> int:
        target, limits = find_target(method, uri), self.settings().limits
        if target.action in self.own:
            return _LARGEST_OWN_BODY
        return limits.retain_body_bytes if target.rules.body_in_memory else limits.passthrough_body_bytes

    def handle(self, request: GateRequest) -> None:
        target = find_target(request.method, request.uri)
        if target.action in self.own:
            request.prepath, request.postpath = [], unquote_to_bytes(request.path[1:]).split(b"/")
            request.render(self.own[target.action])
        elif not request.uri.startswith(b"/"):
            send(request, json_reply({"detail": "The request's target must be a path."}, 400))
        elif any(VIA in via for via in request.requestHeaders.getRawHeaders("via", ())):
            send(request, json_reply({"detail": _LOOP}, LOOP_DETECTED))
        elif self.monitor.is_base_path(target.prefix):
            self._dispatch(request, target)
        else:
            Deferred.fromCoroutine(self._dispatch_if_base_path(request, target))

    async def _dispatch_if_base_path(self, request: GateRequest, target: Target) -> None:
        try:
            is_base_path = await self.monitor.try_base_path(target.prefix)
            if not request.gone:
                self._dispatch(request, target if is_base_path else UNKNOWN)
        except Exception as error:
            send(request, reply_to_error(error))

    def _dispatch(self, request: GateRequest, target: Target) -> None:
        request.uri = self.relay.without_base_path(request.uri)
        call = self._parse(request, target)
        self.recorder.watch(call)
        if not self.pipeline.has_a_part_in(call):
            self.relay.forward(request)
            return
        # A read ends when its client leaves. A change goes on: one that reached Hindsight must reach the queue.
        ends_with_client = call.only_reads or call.target.rules.ends_with_client
        finished = request.notifyFinish()
        answering = Deferred.fromCoroutine(self._answer(call))
        finished.addErrback(lambda _: answering.cancel() if ends_with_client else None)

    def _parse(self, request: GateRequest, target: Target) -> ApiCall:
        tool = read_tool_call(request) if target.action is Action.MCP and request.method == b"POST" else None
        if tool is None:
            return RestCall(request, target, self.relay, self.keys, self.settings())
        target, stream = target_of(tool, request, target), EventStream(request, self.clock)
        return McpCall(
            request,
            target,
            self.relay,
            self.keys,
            self.settings(),
            tool=tool,
            stream=stream,
            offered_tools=self.offered_tools,
            new_id=self.new_id,
        )

    async def _answer(self, call: ApiCall) -> None:
        try:
            reply = await call.respond(self.pipeline.answer)
        except CancelledError:
            return
        except Exception as error:
            reply = reply_to_error(error)
        if reply is not None:
            send(call.request, reply)
        elif not call.request.gone:
            self.recorder.note_forwarded(call)
            self.relay.forward(call.request)
