"""Serializes a method's requests, so that a bug in the caller does not pass for a lost worker.

If a request cannot be serialized, or a stream of them raises, gRPC hides the error and ends the
call as CANCELLED or INTERNAL. So that work is done here, and gRPC is given only bytes.
"""

from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from google.protobuf import descriptor_pool
from google.protobuf.message import Message

from .loss import WorkerLost


class Method:
    def __init__(
        self, make: Callable[..., Any], path: str, options: dict[str, Any], *, streams: bool = False
    ) -> None:
        """`make` is the channel's function for this kind of call, and `options` are the stub's."""
        self.name = path.rpartition("/")[2]
        self.start = make(path, **options | {"request_serializer": None})
        self._serializer = options.get("request_serializer")
        self._streams = streams
        self._request_type = None
        with suppress(KeyError):  # The service may have no .proto file.
            found = descriptor_pool.Default().FindMethodByName(path.strip("/").replace("/", "."))
            self._request_type = found.input_type.full_name

    @contextmanager
    def serializing(self, request: Any) -> Iterator[bytes | AsyncIterator[bytes]]:
        errors: list[Exception] = []

        async def stream() -> AsyncIterator[bytes]:
            try:
                if isinstance(request, AsyncIterable):
                    async for each in request:
                        yield self._serialize(each)
                else:
                    for each in request:
                        yield self._serialize(each)
            except Exception as error:
                errors.append(error)
                raise

        if self._streams and not isinstance(request, Iterable | AsyncIterable):
            raise TypeError(f"{self.name} takes an iterator, not {type(request).__name__}")
        try:
            yield stream() if self._streams else self._serialize(request)
        except WorkerLost:
            if not errors:
                raise
        if errors:
            raise errors[0] from None

    def _serialize(self, request: Any) -> bytes:
        # A generated stub would serialize a message of any type, and the worker would misread it.
        given = request.DESCRIPTOR.full_name if isinstance(request, Message) else None
        if given and self._request_type not in (None, given):
            raise TypeError(f"{self.name} takes {self._request_type}, not {given}")
        data = self._serializer(request) if self._serializer else request
        if not isinstance(data, bytes):
            raise TypeError(f"{self.name} takes bytes, not {type(data).__name__}")
        return data
