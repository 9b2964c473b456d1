"""An upload's form, sent as fast as Hindsight reads it and no faster."""

import re
from collections.abc import Awaitable, Callable
from itertools import count

from pydantic_core import to_json
from twisted.internet.defer import CancelledError, Deferred
from twisted.internet.interfaces import IConsumer
from twisted.web.iweb import IBodyProducer
from zope.interface import implementer

from hsgate.queue.model import Json


@implementer(IBodyProducer)
class MultipartBody:
    """An upload's form, read from the queue's rows where treq's would need a file. `boundary` must not occur in it."""

    def __init__(self, boundary: str, options: Json, file: Json, read_chunk: Callable[[int], Awaitable[bytes]]) -> None:
        name = re.sub(r'(["\\])', r"\\\1", re.sub(r"[\r\n]", " ", file["name"]))
        media_type = f"Content-Type: {file['media_type']}\r\n" if file["media_type"] else ""
        part = f"--{boundary}\r\nContent-Disposition: form-data; name="
        field = f'{part}"request"\r\n\r\n{to_json(options).decode()}\r\n'
        self._head = f'{field}{part}"files"; filename="{name}"\r\n{media_type}\r\n'.encode()
        self._tail = f"\r\n--{boundary}--\r\n".encode()
        self._read_chunk = read_chunk
        self._resumed: Deferred[None] | None = None
        self.content_type = f"multipart/form-data; boundary={boundary}"
        self.length = len(self._head) + file["size"] + len(self._tail)

    def startProducing(self, consumer: IConsumer) -> Deferred[None]:
        self._producing = Deferred.fromCoroutine(self._produce(consumer))
        done: Deferred[None] = Deferred()  # A producer that has been stopped must never report.
        self._producing.addCallbacks(
            done.callback, lambda why: None if why.check(CancelledError) else done.errback(why)
        )
        return done

    def pauseProducing(self) -> None:
        self._resumed = self._resumed or Deferred()

    def resumeProducing(self) -> None:
        resumed, self._resumed = self._resumed, None
        if resumed:
            resumed.callback(None)

    def stopProducing(self) -> None:
        self._producing.cancel()

    async def _produce(self, consumer: IConsumer) -> None:
        consumer.write(self._head)
        for number in count():
            if self._resumed:
                await self._resumed
            if not (chunk := await self._read_chunk(number)):
                break
            consumer.write(chunk)
        consumer.write(self._tail)
