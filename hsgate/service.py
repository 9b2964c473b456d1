"""The process's life: listening, reloading, telling systemd, and stopping in the right order."""

import os
import signal
import socket
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from pathlib import Path
from types import FrameType
from typing import Any

from twisted.application.internet import TimerService
from twisted.application.service import Service
from twisted.internet.address import IPv6Address, UNIXAddress
from twisted.internet.defer import Deferred, TimeoutError, maybeDeferred
from twisted.internet.endpoints import serverFromString
from twisted.internet.task import deferLater

from hsgate.app import Gate
from hsgate.config import loading
from hsgate.config.settings import NEEDS_RESTART
from hsgate.errors import StoreUnavailable
from hsgate.queue.folder import Folder
from hsgate.telemetry import logs
from hsgate.web.server import GateSite

_GRACE_SECONDS = 60
_STALE_TICK_SECONDS = 30


class _CannotListen(Exception):
    pass


class Notifier:
    def __init__(self, environ: Mapping[str, str]) -> None:
        address = environ.get("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        self.watchdog_seconds = int(environ.get("WATCHDOG_USEC") or 0) / 1e6

    def send(self, message: str) -> None:
        if self._address:
            with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
                sender.setblocking(False)
                sender.sendto(message.encode(), self._address)


@dataclass(kw_only=True, eq=False)
class GateService(Service):
    """The service that twistd starts and stops. It opens the gate's ports, and reloads the config on SIGHUP."""

    gate: Gate
    folder: Folder
    config: Path | None
    notifier: Notifier
    fail: Callable[[str], None]
    reactor: Any
    queue_problem: str | None = None
    _port: Any = None
    _model_ports: list[Any] = field(default_factory=list)

    def startService(self) -> None:
        super().startService()
        signal.signal(signal.SIGHUP, lambda *_: self.reactor.callFromThread(self._reload))
        self.reactor.callWhenRunning(self._handle_stop_signals)
        self.reactor.callWhenRunning(lambda: Deferred.fromCoroutine(self._start()))

    def stopService(self) -> Deferred[None]:
        super().stopService()
        return Deferred.fromCoroutine(self._stop())

    def give_up_queue(self, problem: str) -> None:
        """Stop the gate, or only its queue if people's chat goes through the model proxy."""
        if self.gate.model_proxy is None:
            self.fail(problem)
            return
        self.queue_problem = problem
        logs.warn("only_model_proxy", problem=problem)
        self.notifier.send(f"STATUS=Only the model proxy is running: {problem}")
        Deferred.fromCoroutine(self._stop_queue())

    def _handle_stop_signals(self) -> None:
        """Pass only the first stop signal to Twisted's handler, which logs a traceback for each further one."""
        received = count(1)

        def pass_on(handler: Callable[..., None], number: int, frame: FrameType | None) -> None:
            if next(received) == 1:
                self.reactor.callFromThread(handler, number, frame)

        for number in (signal.SIGINT, signal.SIGTERM):
            if callable(handler := signal.getsignal(number)):  # A shell's background job ignores SIGINT.
                signal.signal(number, partial(pass_on, handler))

    async def _start(self) -> None:
        settings, proxy = self.gate.settings, self.gate.model_proxy
        if problem := self.queue_problem or await self._load():
            self.give_up_queue(problem)
        try:
            for endpoint, site in proxy.sites.items() if proxy else ():
                self._model_ports.append(await self._listen("model.listen", endpoint, site))
            if not problem:
                self._port = await self._listen("listen", settings.listen, self.gate.site)
        except _CannotListen as error:
            self.fail(str(error))
            return
        if self._port:
            self.gate.startService()
            self._announce()
        if self._port or self._model_ports:
            self.notifier.send("READY=1")
        if self.notifier.watchdog_seconds:
            TimerService(self.notifier.watchdog_seconds / 3, self._feed_watchdog).startService()

    async def _load(self) -> str | None:
        """Load the gate's state. Returns why the queue cannot be used, if it cannot."""
        try:
            await self.gate.load()
        except StoreUnavailable:
            return f"{self.folder.queue} cannot be used. Check the space on its disk, and its permissions."
        except Exception as error:
            logs.crash("load_error", error)
            return f"cannot load {self.folder.queue} ({type(error).__name__}); the log says where"
        return None

    async def _listen(self, key: str, endpoint: str, site: GateSite) -> Any:
        try:
            return await serverFromString(self.reactor, endpoint).listen(site)
        except Exception as error:  # Each kind of endpoint has errors of its own.
            message = f"{key}: cannot listen on {endpoint} ({error}); free the address or choose another"
            raise _CannotListen(message) from None

    def _announce(self) -> None:
        settings = self.gate.settings
        address = _url_of(self._port.getHost(), secure=settings.listen.startswith(("ssl:", "tls:")))
        with suppress(OSError):  # A full disk must not stop the drain that would empty it.
            self.folder.note_start(address, self.config)
        next_window = self.gate.scheduler.next_window_text()
        logs.info("started", listen=address, queue=self.folder.queue, next_window=next_window)

    async def _stop(self) -> None:
        """Stop in order. The pool closes after this, and finishes any commit that it has begun."""
        self.notifier.send("STOPPING=1")
        has_queue = self._port is not None
        with suppress(TimeoutError):
            await Deferred.fromCoroutine(self._finish_requests()).addTimeout(_GRACE_SECONDS, self.reactor)
        await deferLater(self.reactor, 0.05)  # The last answers are still in their sockets' buffers.
        if has_queue:
            with suppress(StoreUnavailable):
                await self.gate.close()
            logs.info("stopped")

    async def _stop_queue(self) -> None:
        port, self._port = self._port, None
        if port:
            await maybeDeferred(port.stopListening)
            await self.gate.stopService()
            await self.gate.site.finish_requests()

    async def _finish_requests(self) -> None:
        """The model proxy closes last, since a reflect that is under way still calls the model."""
        if proxy := self.gate.model_proxy:
            proxy.dispatcher.stop()
        await self._stop_queue()
        for port in self._model_ports:
            await maybeDeferred(port.stopListening)
        for site in proxy.sites.values() if proxy else ():
            await site.finish_requests()

    def _reload(self) -> None:
        old = self.gate.settings
        try:
            new = loading.load(self.config, os.environ)
        except loading.ConfigError as error:
            logs.warn("reload_refused", problem=error, settings="unchanged")
            return
        fixed = {key: getattr(old, key) for key in old.differences(new) if key in NEEDS_RESTART}
        self.gate.reconfigure(new.model_copy(update=fixed))
        logs.info("reloaded", needs_restart=",".join(fixed) or None)

    def _feed_watchdog(self) -> None:
        if self.queue_problem or self.gate.drain.seconds_since_last_tick() < _STALE_TICK_SECONDS:
            self.notifier.send("WATCHDOG=1")


def _url_of(address: Any, *, secure: bool) -> str:
    if isinstance(address, UNIXAddress):
        return f"unix:{Path(os.fsdecode(address.name or b'')).absolute()}"
    host = f"[{address.host}]" if isinstance(address, IPv6Address) else address.host
    return f"{'https' if secure else 'http'}://{host}:{address.port}"
