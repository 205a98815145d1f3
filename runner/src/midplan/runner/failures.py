"""The ways in which a call can end badly, and the gRPC status of each."""

import grpc
from google.protobuf import any_pb2
from google.rpc import status_pb2  # type: ignore[import-untyped]
from grpc_status import rpc_status

from midplan.proto.v1.runner_pb2 import Failure, Lock

# gRPC starts to reject trailers at 8 KiB. The Failure grows by a third as base64, and the headline
# travels twice: once beside it, and once percent-encoded, at up to three times its size.
MESSAGE_BYTES = 4096
_CAUSE_BYTES = 512
_HEADLINE_BYTES = 200

_CODES = {
    Failure.BAD_INPUT: grpc.StatusCode.INVALID_ARGUMENT,
    Failure.CORRUPT_UPLOAD: grpc.StatusCode.DATA_LOSS,
    Failure.OUT_OF_ORDER: grpc.StatusCode.FAILED_PRECONDITION,
    Failure.TOFU_FAILED: grpc.StatusCode.FAILED_PRECONDITION,
    Failure.LOCK_HELD: grpc.StatusCode.FAILED_PRECONDITION,
    Failure.INTERRUPTED: grpc.StatusCode.ABORTED,
    Failure.STATE_UNSAVED: grpc.StatusCode.FAILED_PRECONDITION,
    Failure.TOFU_KILLED: grpc.StatusCode.ABORTED,
    Failure.LEASE_LAPSED: grpc.StatusCode.ABORTED,
    Failure.STATE_LOST: grpc.StatusCode.DATA_LOSS,
    Failure.RUNNER_FAILED: grpc.StatusCode.FAILED_PRECONDITION,
}


class StatusError(Exception):
    """Ends a call with a bare status."""

    def __init__(self, code: grpc.StatusCode, message: str) -> None:
        super().__init__(message)
        self.code = code

    def status(self) -> grpc.Status:
        headline = shorten(str(self).partition("\n")[0], _HEADLINE_BYTES)
        return rpc_status.to_status(
            status_pb2.Status(code=self.code.value[0], message=headline, details=self._details())
        )

    def _details(self) -> list[any_pb2.Any]:
        return []


class StoppingError(StatusError):
    def __init__(self) -> None:
        super().__init__(grpc.StatusCode.UNAVAILABLE, "the runner is shutting down")


class FailureError(StatusError):
    """Ends a call with a typed Failure. The caller must already have redacted `message`."""

    def __init__(
        self,
        kind: Failure.Kind.ValueType,
        message: str,
        *,
        lock: Lock | None = None,
        may_hold_lock: bool = False,
        first_cause: str = "",
    ) -> None:
        message = shorten(message, MESSAGE_BYTES)
        super().__init__(_CODES[kind], message)
        self.failure = Failure(kind=kind, message=message, lock=lock, may_hold_lock=may_hold_lock)
        self.failure.first_cause = shorten(first_cause, _CAUSE_BYTES)

    def _details(self) -> list[any_pb2.Any]:
        packed = any_pb2.Any()
        packed.Pack(self.failure)
        return [packed]


def bad_input(message: str) -> FailureError:
    return FailureError(Failure.BAD_INPUT, message)


def out_of_order(message: str) -> FailureError:
    return FailureError(Failure.OUT_OF_ORDER, message)


def shorten(text: str, limit: int) -> str:
    """Returns at most `limit` bytes of valid UTF-8, with a mark where anything is missing.

    It drops the middle, because an error names its subject first and its cause last.
    """
    data = text.encode(errors="replace")
    if len(data) <= limit:
        return data.decode()
    mark = " [cut] "
    half = (limit - len(mark)) // 2
    return data[:half].decode(errors="ignore") + mark + data[-half:].decode(errors="ignore")
