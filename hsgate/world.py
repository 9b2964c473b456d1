"""The real world that the gate is built in: its reactor, files, threads and connections."""

import ctypes
import os
import platform
import resource
import sqlite3
import sys
import time
import uuid
from contextlib import suppress
from functools import partial
from typing import Any

from twisted.internet.error import ReactorNotRunning
from twisted.internet.selectreactor import SelectReactor
from twisted.internet.threads import deferToThread

from hsgate.app import Gate, World
from hsgate.config import loading, places
from hsgate.hindsight import tokens
from hsgate.hindsight.connections import Connector
from hsgate.queue import file
from hsgate.queue.database import open_pool
from hsgate.queue.delete_log import DeleteLog
from hsgate.queue.folder import Folder
from hsgate.recall.model_loader import ModelLoader
from hsgate.service import GateService, Notifier
from hsgate.telemetry.tracing import tracer_for

_CLOCK_WITH_SLEEP = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)
"""A clock that never steps, and goes on while the machine sleeps. On macOS, CLOCK_MONOTONIC is such a clock."""
_M_MMAP_THRESHOLD = -3
_READERS = 3
_MOST_CONNECTIONS = 1000
_FILES_PER_CONNECTION = 3  # The client's socket, one to Hindsight, and a temporary file for a large body.
_OTHER_FILES = 400
_MOST_FILES_FOR_SELECT = 1024  # On macOS, Twisted's reactor uses select().


def make_service(config: str | None) -> GateService:
    from twisted.internet import reactor as installed  # Only now has twistd chosen it.

    reactor: Any = installed
    path, folder = places.config_path(config, os.environ), Folder(places.data_folder(os.environ))
    try:
        settings = loading.load(path, os.environ)
        folder.claim()
    except (loading.ConfigError, file.StoreError) as error:
        sys.exit(f"hsgate: {error}")
    except OSError as error:
        sys.exit(f"hsgate: {_cannot_use(folder, error)}")
    token, queue_problem = _open_queue(folder)
    if queue_problem and not settings.model:
        sys.exit(f"hsgate: {queue_problem}")

    def fail(message: str) -> None:
        """Exit with an error, which twistd gives a running service no way to do."""
        print(f"hsgate: {message}", file=sys.__stderr__, flush=True)
        reactor.addSystemEventTrigger("after", "shutdown", os._exit, 1)
        with suppress(ReactorNotRunning):
            reactor.stop()

    _limit_heap_growth()
    connections = Connector(reactor)
    # The reactor's own timers follow the wall clock, so a step back of an hour would stop them for an hour.
    reactor.seconds = partial(time.clock_gettime, _CLOCK_WITH_SLEEP)
    sys.setswitchinterval(0.001)  # A long read in a thread would add the default, 5 ms, to each step of a retain.
    world = World(
        monotonic=reactor,
        wall=time.time,
        asleep=lambda: time.clock_gettime(_CLOCK_WITH_SLEEP) - time.monotonic(),
        new_id=lambda: str(uuid.uuid4()),
        pool=open_pool(folder.queue),
        readers=open_pool(folder.queue, _READERS),
        reserve=folder,
        delete_log=DeleteLog(folder.delete_log),
        agent=connections.agent(),
        proxy_agent=connections.verbatim_agent(settings.hindsight_base_url),
        # Model servers close idle connections at times of their own, and a request that is sent just then is lost.
        model_agent=partial(connections.verbatim_agent, persistent=False),
        model_endpoint=connections.endpoint,
        count_within_limit=tokens.count_within_limit,
        embedding_models=ModelLoader(folder.models, reactor),
        offload=deferToThread,
        tracer=tracer_for(os.environ),
        read_settings=partial(loading.load, path, os.environ),
        token=token,
        most_connections=_most_connections(reactor, listeners=1 + len(settings.model)),
        on_damage=lambda: service.give_up_queue(file.damaged(folder.queue)),
    )
    service: GateService = GateService(
        gate=Gate(settings, world),
        folder=folder,
        config=path,
        notifier=Notifier(os.environ),
        fail=fail,
        reactor=reactor,
        queue_problem=queue_problem,
    )
    return service


def _open_queue(folder: Folder) -> tuple[str, str | None]:
    """The admin token, or why the queue cannot be used."""
    try:
        file.prepare(folder.queue, file.migrations())
        return folder.admin_token(), None
    except file.StoreError as error:
        return "", str(error)
    except (OSError, sqlite3.Error) as error:
        return "", _cannot_use(folder, error)


def _cannot_use(folder: Folder, error: Exception) -> str:
    return f"cannot use {folder.path} ({error}); see that this user owns it, and that its disk has room"


def _most_connections(reactor: object, *, listeners: int) -> int:
    """How many connections each listener may have, within the limit on open files."""
    wanted = listeners * _MOST_CONNECTIONS * _FILES_PER_CONNECTION + _OTHER_FILES
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (files := max(soft, min(wanted, hard)), hard))
    files = min(files, _MOST_FILES_FOR_SELECT) if isinstance(reactor, SelectReactor) else files
    return max(min((files - _OTHER_FILES) // _FILES_PER_CONNECTION // listeners, _MOST_CONNECTIONS), 16)


def _limit_heap_growth() -> None:
    """Keep glibc from holding on to blocks the size of the largest body that it has seen, in every thread."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 1 << 20)
