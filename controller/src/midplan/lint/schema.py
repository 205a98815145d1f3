"""The service config that both gRPC core and grpc-go accept, as pydantic models.

A value is valid only in the spelling that both clients read. For any other, validation raises a
BadValue that carries the portable spelling, if there is one.
"""

import json
import math
import re
from decimal import Decimal
from typing import Annotated, Any

import grpc
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, WrapValidator
from pydantic.alias_generators import to_camel

from midplan.base.durations import parse_duration
from midplan.base.errors import suggest
from midplan.lint.findings import Kind

SHORTEST_BACKOFF = "0.002s"
"""Jitter can round 1 ms down to 0, and gRPC core never starts a retry whose timer is 0."""
_MAX_SECONDS = 315_576_000_000
_MAX_BYTES = 2**32 - 1
_MILLISECOND = Decimal("0.001")
_CODES = {code.value[0]: code.name for code in grpc.StatusCode}


class BadValue(ValueError):
    def __init__(self, kind: Kind, message: str, correction: Any = None) -> None:
        super().__init__(message)
        self.kind = kind
        self.correction = correction


def show(value: Any) -> str:
    return json.dumps(value, default=str, skipkeys=True)[:60]


def invalid(value: Any, fix: str) -> BadValue:
    return BadValue(Kind.INVALID, f"{show(value)} is not valid here. {fix}")


def _only_go_holds(value: Any, nearest: Any, reason: str) -> BadValue:
    message = f"{reason}. Write {show(nearest)}, not {show(value)}."
    return BadValue(Kind.CLIENTS_DIFFER, message, nearest)


def _portable(fix: str) -> WrapValidator:
    """Reports a value that had to be converted as misspelt, and one that cannot be as invalid."""

    def check(value: Any, convert: Any) -> Any:
        try:
            spelt = convert(value)
        except ValidationError as error:
            cause = error.errors()[0].get("ctx", {}).get("error")
            raise (cause if isinstance(cause, BadValue) else invalid(value, fix)) from None
        if spelt != value or type(spelt) is not type(value):
            raise BadValue(Kind.SPELLING, f"Write {show(spelt)}, not {show(value)}.", spelt)
        return spelt

    return WrapValidator(check)


def _number(value: Any) -> int | float:
    """The number in `value`, quoted or not. Anything else is NaN, which is in no range."""
    text = str(value).strip()
    if re.fullmatch(r"\+?[0-9]{1,19}", text):
        return int(text)
    if re.fullmatch(r"\+?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?", text):
        return float(text)
    return math.nan


def _size(value: Any) -> int | float:
    if _MAX_BYTES < (number := _number(value)) < 2**63:
        raise _only_go_holds(value, _MAX_BYTES, "gRPC core holds a message's size in 32 bits")
    return number


def _tokens(value: Any) -> int | float:
    if 0 < (number := _number(value)) <= 1000 and number % 1:
        reason = "The schema in gRFC A6 allows a fraction, but gRPC core reads only whole numbers"
        raise _only_go_holds(value, math.ceil(number), reason)
    return number


def _seconds(value: Any) -> Decimal:
    """Reads the durations of protobuf, such as ".5s", and those of Go, such as "1m30s"."""
    text = value if isinstance(value, str) else ""
    if re.fullmatch(r"\+?([0-9]{1,12}(\.[0-9]{0,9})?|\.[0-9]{1,9})s", text):
        return Decimal(text[:-1])
    return Decimal(str(parse_duration(text)))


def milliseconds(duration: str) -> int:
    """Rounds down, because gRPC core counts in whole milliseconds."""
    return int(_seconds(duration) / _MILLISECOND)


def _duration(value: Any) -> str:
    if (seconds := _seconds(value)) > _MAX_SECONDS:
        raise invalid(value, f"Write a time of {_MAX_SECONDS}s or less.")
    if seconds < _MILLISECOND:
        raise ValueError
    portable = re.fullmatch(r"[0-9]+(\.[0-9]{1,9})?s", value)
    return str(value) if portable else f"{seconds.normalize():f}s"


def _timeout(value: Any) -> str:
    if isinstance(value, str) and re.fullmatch(r"0+(\.0{1,9})?s", value):
        reason = "gRPC core takes it for no timeout, and grpc-go ends every call at once"
        raise invalid(value, f'{reason}. Write a time such as "600s".')
    return _duration(value)


def _backoff(value: Any) -> str:
    if 0 < _seconds(value) < _MILLISECOND:
        raise _only_go_holds(value, SHORTEST_BACKOFF, "gRPC core counts in whole milliseconds")
    return _duration(value)


def _boolean(value: Any) -> bool | None:
    return {"true": True, "false": False}.get(str(value).casefold())


def _printable(value: Any) -> str | None:
    return value if isinstance(value, str) and value.isprintable() else None


def _status_code(value: Any) -> str:
    name = _CODES.get(value, "") if type(value) is int else str(value).upper()
    if name not in _CODES.values():
        raise invalid(value, f"It is not a status code. {suggest(name, _CODES.values())}")
    return name


def _json(value: Any) -> Any:
    try:
        json.dumps(value, allow_nan=False)
    except (TypeError, ValueError):
        raise invalid(value, "Write only what JSON can hold.") from None
    return value


_NUMBER = BeforeValidator(_number)
_DURATION = _portable('Write a time of 0.001s or more, such as "0.1s" or "600s".')

Text = Annotated[str, BeforeValidator(_printable), _portable("Write a name.")]
Boolean = Annotated[bool, BeforeValidator(_boolean), _portable("Write true or false.")]
Timeout = Annotated[str, BeforeValidator(_timeout), _DURATION]
Backoff = Annotated[str, BeforeValidator(_backoff), _DURATION]
StatusCode = Annotated[str, BeforeValidator(_status_code), _portable("Write a status code.")]
Attempts = Annotated[
    int, Field(ge=1, lt=2**31), _NUMBER, _portable("Write a whole number from 1 to 2147483647.")
]
Size = Annotated[
    int,
    Field(ge=0, le=_MAX_BYTES),
    BeforeValidator(_size),
    _portable(f"Write a whole number from 0 to {_MAX_BYTES}."),
]
Tokens = Annotated[
    int,
    Field(gt=0, le=1000),
    BeforeValidator(_tokens),
    _portable("Write a number above 0, up to 1000."),
]
# gRPC core holds the multiplier in a 32-bit float, and the ratio's thousandths in a 32-bit integer.
Multiplier = Annotated[
    int | float, Field(ge=1e-37, le=1e38), _NUMBER, _portable("Write a number above 0, such as 2.")
]
Ratio = Annotated[
    int | float, Field(ge=1e-3, le=1e6), _NUMBER, _portable("Write a number from 0.001 to 1000000.")
]
Opaque = Annotated[Any, BeforeValidator(_json)]
"""A setting that has no bearing on a worker's death. Lint leaves it to grpcio to judge."""


class Model(BaseModel):
    """Only validation's errors are used. A required field's example is what a correction adds."""

    model_config = ConfigDict(alias_generator=to_camel)


class RetryPolicy(Model):
    max_attempts: Attempts = Field(examples=[4])
    initial_backoff: Backoff = Field(examples=["0.1s"])
    max_backoff: Backoff = Field(examples=["1s"])
    backoff_multiplier: Multiplier = Field(examples=[2])
    retryable_status_codes: list[StatusCode] = Field(
        min_length=1, strict=True, examples=[["UNAVAILABLE"]]
    )


class MethodName(Model):
    service: Text | None = None
    method: Text | None = None


class MethodConfig(Model):
    name: list[MethodName] = Field([], strict=True)
    wait_for_ready: Boolean | None = None
    timeout: Timeout | None = None
    max_request_message_bytes: Size | None = None
    max_response_message_bytes: Size | None = None
    retry_policy: RetryPolicy | None = None


class RetryThrottling(Model):
    max_tokens: Tokens = Field(examples=[10])
    token_ratio: Ratio = Field(examples=[0.1])


class HealthCheckConfig(Model):
    service_name: Text | None = None


class ServiceConfig(Model):
    method_config: list[MethodConfig] = Field([], strict=True)
    retry_throttling: RetryThrottling | None = None
    health_check_config: HealthCheckConfig | None = None
    load_balancing_policy: Opaque = None
    load_balancing_config: Opaque = None
    connection_scaling: Opaque = None
