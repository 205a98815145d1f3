"""The interceptor that authorises and logs every call, and a base class for writing one."""

import abc
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import grpc
import structlog

from midplan.proto.v1.runner_pb2 import Failure
from midplan.runner.failures import FailureError, StatusError

log = structlog.get_logger()

CONTROLLER = "midplan-controller"


@dataclass(frozen=True)
class Call:
    method: str
    request: object
    context: "grpc.aio.ServicerContext[Any, Any]"
    proceed: Callable[[], Awaitable[object]]


class Interceptor(grpc.aio.ServerInterceptor):
    """Runs code around a handler, whether its request is unary or a stream."""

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


class AuthAndLogInterceptor(Interceptor):
    """Admits only the controller, logs each call, and turns an exception into a gRPC status."""

    async def around(self, call: Call) -> object:
        run_id = getattr(call.request, "run_id", "")
        with structlog.contextvars.bound_contextvars(method=call.method, run_id=run_id):
            call_log = log.bind(attempt=_attempt(call))
            call_log.info("call.started")
            # When the client disconnects, gRPC cancels the handler, and this code is logged.
            code = grpc.StatusCode.CANCELLED
            try:
                reply = await _authorize_and_run(call)
                code = grpc.StatusCode.OK
                return reply
            except StatusError as error:
                code, status = error.code, error.status()
                call_log = call_log.bind(error=status.details)
            finally:
                call_log.info("call.finished", code=code.name)
        return await call.context.abort(status.code, status.details, status.trailing_metadata)


async def _authorize_and_run(call: Call) -> object:
    # TLS proved only that the CA signed the certificate, and the CA also signs for every runner.
    names = list(call.context.auth_context().get("x509_common_name", ()))
    identities = list(call.context.peer_identities() or ())
    if names != [CONTROLLER.encode()] or CONTROLLER.encode() not in identities:
        raise StatusError(grpc.StatusCode.PERMISSION_DENIED, f"only {CONTROLLER} may call a runner")
    try:
        return await call.proceed()
    except StatusError:
        raise
    except OSError as error:
        raise _runner_error(call, f"the runner cannot use its files: {error}") from None
    except Exception as error:
        # gRPC would send the exception's text to the client, and that text may quote a secret.
        log.exception("call.crashed")
        message = f"the runner hit a bug ({type(error).__name__}). Its log has the traceback"
        raise _runner_error(call, message) from None


def _runner_error(call: Call, message: str) -> StatusError:
    # A Failure would tell the controller that the Apply is over, but tofu may still be running.
    if call.method == "Apply":
        return StatusError(grpc.StatusCode.INTERNAL, message)
    return FailureError(Failure.RUNNER_FAILED, message, may_hold_lock=True)


def _attempt(call: Call) -> int:
    """Returns the attempt's number, from 1. gRPC tells only the server of its own retries."""
    for key, value in call.context.invocation_metadata() or ():
        if key == "grpc-previous-rpc-attempts" and value.isdigit():
            return int(value) + 1
    return 1
