"""A base for interceptors that run code around a handler, whatever the shape of its call."""

import abc
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import grpc


@dataclass(frozen=True)
class Call:
    method: str
    request: object
    context: "grpc.aio.ServicerContext[Any, Any]"
    proceed: Callable[[], Awaitable[object]]


class Interceptor(grpc.aio.ServerInterceptor):
    @abc.abstractmethod
    async def around(self, call: Call) -> object:
        """Returns the reply, which is normally `await call.proceed()`."""

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        if (handler := await continuation(handler_call_details)) is None:
            return None
        method = handler_call_details.method.rpartition("/")[2]
        sides = (handler.request_streaming, handler.response_streaming)
        shape = "_".join("stream" if streaming else "unary" for streaming in sides)
        behaviour = getattr(handler, shape)

        async def wrapped(request: object, context: "grpc.aio.ServicerContext[Any, Any]") -> object:
            return await self.around(
                Call(method, request, context, lambda: behaviour(request, context))
            )

        return getattr(grpc, f"{shape}_rpc_method_handler")(
            wrapped, handler.request_deserializer, handler.response_serializer
        )
