"""The process's life: listening, reloading, telling systemd, and stopping in the right order."""

import os
import signal
import socket
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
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
from hsgate.times import iso

_GRACE_SECONDS = 60
_STALE_TICK_SECONDS = 30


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
    gate: Gate
    folder: Folder
    config: Path | None
    notifier: Notifier
    fail: Callable[[str], None]
    reactor: Any
    _port: Any = None

    def startService(self) -> None:
        super().startService()
        signal.signal(signal.SIGHUP, lambda *_: self.reactor.callFromThread(self._reload))
        self.reactor.callWhenRunning(lambda: Deferred.fromCoroutine(self._start()))

    def stopService(self) -> Deferred[None]:
        super().stopService()
        return Deferred.fromCoroutine(self._stop())

    async def _start(self) -> None:
        settings = self.gate.settings
        try:
            await self.gate.load()
        except StoreUnavailable:
            return self.fail(f"{self.folder.queue} cannot be used. Check the space on its disk, and its permissions.")
        except Exception as error:
            logs.crash("load_error", error)
            return self.fail(f"cannot load {self.folder.queue} ({type(error).__name__}); the log says where")
        try:
            self._port = await serverFromString(self.reactor, settings.listen).listen(self.gate.site)
        except Exception as error:  # Each kind of endpoint has errors of its own.
            return self.fail(
                f"listen: cannot listen on {settings.listen} ({error}); free the address or choose another"
            )
        self.gate.startService()

        address = _url_of(self._port.getHost(), secure=settings.listen.startswith(("ssl:", "tls:")))
        with suppress(OSError):  # A full disk must not stop the drain that would empty it.
            self.folder.note_start(address, self.config)
        now = self.gate.clock.seconds()
        opening = (schedule := self.gate.scheduler.schedule).next_opening(now)
        when = (
            "now"
            if schedule.current(now)
            else iso(round(opening + schedule.skew), schedule.zone)
            if opening
            else "never"
        )
        logs.info("started", listen=address, queue=self.folder.queue, next_window=when)
        self.notifier.send("READY=1")
        if self.notifier.watchdog_seconds:
            TimerService(self.notifier.watchdog_seconds / 3, self._feed_watchdog).setServiceParent(self.gate)
        return None

    async def _stop(self) -> None:
        """The pool closes after this, and finishes any commit that it has begun."""
        self.notifier.send("STOPPING=1")
        if self._port is None:
            return
        await maybeDeferred(self._port.stopListening)
        await self.gate.stopService()
        with suppress(TimeoutError):
            await Deferred.fromCoroutine(self.gate.site.finish_requests()).addTimeout(_GRACE_SECONDS, self.reactor)
        await deferLater(self.reactor, 0.05)  # The last answers are still in their sockets' buffers.
        with suppress(StoreUnavailable):
            await self.gate.database.vacuum()
        logs.info("stopped")

    def _reload(self) -> None:
        old = self.gate.settings
        try:
            new = loading.load(self.config, os.environ)
        except loading.ConfigError as error:
            logs.warn("reload_refused", problem=error, settings="unchanged")
            return
        fixed = {key: getattr(old, key) for key in NEEDS_RESTART if getattr(old, key) != getattr(new, key)}
        self.gate.reconfigure(new.model_copy(update=fixed))
        logs.info("reloaded", needs_restart=",".join(fixed) or None)

    def _feed_watchdog(self) -> None:
        if self.gate.clock.seconds() - self.gate.drain.last_tick < _STALE_TICK_SECONDS:
            self.notifier.send("WATCHDOG=1")


def _url_of(address: Any, *, secure: bool) -> str:
    if isinstance(address, UNIXAddress):
        return f"unix:{Path(os.fsdecode(address.name or b'')).absolute()}"
    host = f"[{address.host}]" if isinstance(address, IPv6Address) else address.host
    return f"{'https' if secure else 'http'}://{host}:{address.port}"
