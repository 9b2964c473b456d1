"""The process's life: listening, reloading, and stopping in the right order."""

import os
import signal
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from twisted.application.service import Service
from twisted.internet.address import IPv6Address, UNIXAddress
from twisted.internet.defer import Deferred, TimeoutError, maybeDeferred
from twisted.internet.endpoints import serverFromString
from twisted.internet.task import LoopingCall, deferLater

from hsgate.app import Gate
from hsgate.config.loading import ConfigError
from hsgate.config.settings import NEEDS_RESTART, Settings
from hsgate.core.times import iso
from hsgate.store.database import StoreUnavailable
from hsgate.store.folder import Folder
from hsgate.systemd import Notifier
from hsgate.telemetry import logs

_GRACE_SECONDS = 60
_STALE_TICK_SECONDS = 30


class GateService(Service):
    def __init__(
        self,
        gate: Gate,
        folder: Folder,
        read_settings: Callable[[], Settings],
        notifier: Notifier,
        fail: Callable[[str], None],
        reactor: Any,
    ) -> None:
        self._gate = gate
        self._folder = folder
        self._read_settings = read_settings
        self._notifier = notifier
        self._fail = fail
        self._reactor = reactor
        self._port: Any = None
        self._watchdog = LoopingCall(self._reassure)

    def startService(self) -> None:
        super().startService()
        signal.signal(signal.SIGHUP, lambda *_: self._reactor.callFromThread(self._reload))
        self._reactor.callWhenRunning(lambda: Deferred.fromCoroutine(self._start()))

    def stopService(self) -> Deferred[None]:
        super().stopService()
        return Deferred.fromCoroutine(self._stop())

    async def _start(self) -> None:
        settings = self._gate.settings
        try:
            await self._gate.load()
            self._port = await serverFromString(self._reactor, settings.listen).listen(self._gate.site)
        except StoreUnavailable:
            self._fail(f"{self._folder.queue} cannot be used. Check the space on its disk, and its permissions.")
            return
        except Exception as error:  # Each kind of endpoint has errors of its own.
            self._fail(f"listen: cannot listen on {settings.listen} ({error}); free the address or choose another")
            return
        self._gate.start()

        address = _url_of(self._port.getHost(), secure=settings.listen.startswith(("ssl:", "tls:")))
        with suppress(OSError):  # A full disk must not stop the drain that would empty it.
            self._folder.address.touch(mode=0o600)
            self._folder.address.write_text(address + "\n")
        now = self._reactor.seconds()
        opening = settings.schedule.next_opening(now)
        when = "now" if settings.schedule.current(now) else iso(opening, settings.schedule.zone) if opening else "never"
        logs.info("started", listen=address, queue=self._folder.queue, next_window=when)
        self._notifier.send("READY=1")
        if self._notifier.watchdog_seconds:
            self._watchdog.start(self._notifier.watchdog_seconds / 3)

    async def _stop(self) -> None:
        """The pool closes after this, and finishes any commit that it has begun."""
        self._notifier.send("STOPPING=1")
        if self._port is None:
            return
        await maybeDeferred(self._port.stopListening)
        self._gate.stop()
        with suppress(TimeoutError):
            await self._gate.site.finish_requests().addTimeout(_GRACE_SECONDS, self._reactor)
        await deferLater(self._reactor, 0.05)  # The last answers are still in their sockets' buffers.
        with suppress(StoreUnavailable):
            await self._gate.database.tidy()
        logs.info("stopped")

    def _reload(self) -> None:
        old = self._gate.settings
        try:
            new = self._read_settings()
        except ConfigError as error:
            logs.warn("reload_refused", problem=error, settings="unchanged")
            return
        fixed = {key: getattr(old, key) for key in NEEDS_RESTART if getattr(old, key) != getattr(new, key)}
        self._gate.reconfigure(new.model_copy(update=fixed))
        logs.info("reloaded", needs_restart=",".join(fixed) or None)

    def _reassure(self) -> None:
        if self._reactor.seconds() - self._gate.drain.last_tick < _STALE_TICK_SECONDS:
            self._notifier.send("WATCHDOG=1")


def _url_of(address: Any, *, secure: bool) -> str:
    if isinstance(address, UNIXAddress):
        return f"unix:{Path(os.fsdecode(address.name or b'')).absolute()}"
    host = f"[{address.host}]" if isinstance(address, IPv6Address) else address.host
    return f"{'https' if secure else 'http'}://{host}:{address.port}"
