"""What every call passes through: the check of who is calling, the log, and error to status."""

import grpc
import structlog

from midplan.proto.v1.runner_pb2 import Failure
from midplan.runner.failures import FailureError, StatusError
from midplan.runner.interceptor import Call, Interceptor

log = structlog.get_logger()

CONTROLLER = "midplan-controller"


class Gate(Interceptor):
    async def around(self, call: Call) -> object:
        run_id = getattr(call.request, "run_id", "")
        with structlog.contextvars.bound_contextvars(method=call.method, run_id=run_id):
            call_log = log.bind(attempt=_attempt(call))
            call_log.info("call.started")
            # gRPC cancels the handler when the client goes, and says no more than that.
            code = grpc.StatusCode.CANCELLED
            try:
                reply = await _admit(call)
                code = grpc.StatusCode.OK
                return reply
            except StatusError as error:
                code, status = error.code, error.status()
                call_log = call_log.bind(error=status.details)
            finally:
                call_log.info("call.finished", code=code.name)
        return await call.context.abort(status.code, status.details, status.trailing_metadata)


async def _admit(call: Call) -> object:
    # TLS proved only that the CA signed the certificate, and it signs every runner's too.
    names = list(call.context.auth_context().get("x509_common_name", ()))
    identities = list(call.context.peer_identities() or ())
    if names != [CONTROLLER.encode()] or CONTROLLER.encode() not in identities:
        raise StatusError(grpc.StatusCode.PERMISSION_DENIED, f"only {CONTROLLER} may call a runner")
    try:
        return await call.proceed()
    except StatusError:
        raise
    except OSError as error:
        raise _own_fault(call, f"the runner cannot use its files: {error}") from None
    except Exception as error:
        # Left to gRPC, the exception's text would go to the client, with whatever it quotes.
        log.exception("call.crashed")
        message = f"the runner hit a bug ({type(error).__name__}). Its log has the traceback"
        raise _own_fault(call, message) from None


def _own_fault(call: Call, message: str) -> StatusError:
    # A Failure would tell the controller that the Apply is over, and this cannot vouch for that.
    if call.method == "Apply":
        return StatusError(grpc.StatusCode.INTERNAL, message)
    return FailureError(Failure.RUNNER_FAILED, message, may_hold_lock=True)


def _attempt(call: Call) -> int:
    """Counts from 1. gRPC retries out of the client's sight, so only the server can tell."""
    for key, value in call.context.invocation_metadata() or ():
        if key == "grpc-previous-rpc-attempts" and value.isdigit():
            return int(value) + 1
    return 1
