"""Whether grpc-go takes a service config. grpcio can be asked, but Go has to be modelled.

grpc-go first decodes the JSON into structs, and then checks what it decoded. So does this module.
"""

import json
import math
import re
from typing import Any

import grpc

BUILT_IN_BALANCERS = ("pick_first", "round_robin")
_CODES = [form for code in grpc.StatusCode for form in (code.name, code.value[0])]


def go_accepts(config: Any) -> bool:
    """The answer of a program that imports no balancer beyond the built-in ones."""
    try:
        json.dumps(config, allow_nan=False, default=str, skipkeys=True)
        decoded = _decode(config, _SERVICE_CONFIG) or {}
        _check_balancers(decoded.get("loadBalancingConfig"))
        # grpc-go checks the range of retryThrottling only in a config that has methodConfig.
        if "methodConfig" in decoded:
            _check_entries(decoded["methodConfig"])
            if (throttling := decoded.get("retryThrottling")) is not None:
                _require(0 < throttling.get("maxTokens", 0) <= 1000)
                _require(throttling.get("tokenRatio", 0) > 0)
    except (ValueError, OverflowError):
        return False
    return True


def _decode(value: Any, shape: Any) -> Any:
    """As Go's encoding/json does: keys match in any letter case, and null is an absent value."""
    if value is None and shape is not _backoff:
        return None
    if isinstance(shape, dict):
        _require(isinstance(value, dict))
        keys = {key.casefold(): key for key in shape}
        fields = {
            key: _decode(item, shape[key])
            for written, item in value.items()
            if (key := keys.get(str(written).casefold()))
        }
        return {key: item for key, item in fields.items() if item is not None}
    if isinstance(shape, list):
        _require(isinstance(value, list))
        return [_decode(item, shape[0]) for item in value]
    if isinstance(shape, type):
        _require(type(value) is shape)
        return value
    return shape(value)


def _int64(value: Any) -> Any:
    _require(type(value) is int and -(2**63) <= value < 2**63)
    return value


def _float64(value: Any) -> Any:
    _require(type(value) in (int, float) and math.isfinite(value))
    return value


def _seconds(value: Any) -> float:
    # Each side of the point is parsed as an integer, so each may have a sign of its own.
    pattern = r"(-?)([+-]?[0-9]+)?(?:\.([+-]?[0-9]+)?)?s"
    if not isinstance(value, str) or not (parts := re.fullmatch(pattern, value)):
        raise ValueError
    minus, whole, fraction = parts.groups(default="")
    _require(bool(whole or fraction) and len(fraction) <= 9 and int(whole or 0) <= 315_576_000_000)
    seconds = int(whole or 0) + float(fraction or 0) / 10.0 ** len(fraction)
    return -seconds if minus else seconds


def _backoff(value: Any) -> float:
    """grpc-go parses a null back-off and fails, whereas it takes a null timeout as absent."""
    return _seconds(value)


def _status_code(value: Any) -> Any:
    _require(type(value) in (int, str) and value in _CODES)
    return value


def _check_balancers(choices: list[dict[str, Any] | None] | None) -> None:
    if choices is None:
        return
    for choice in choices:
        _require(len(choice or ()) == 1)
        if any(name in BUILT_IN_BALANCERS for name in choice or ()):
            _decode(choice, {"pick_first": {"shuffleAddressList": bool}})
            return
    raise ValueError


def _check_entries(entries: list[dict[str, Any] | None]) -> None:
    names = []
    for entry in entries:
        if not entry or "name" not in entry:
            continue
        if (retry := entry.get("retryPolicy")) is not None:
            _require(retry.get("maxAttempts", 0) > 1 and bool(retry.get("retryableStatusCodes")))
            for key in ("initialBackoff", "maxBackoff", "backoffMultiplier"):
                _require(retry.get(key, 0) > 0)
        for name in entry["name"]:
            service, method = (name or {}).get("service", ""), (name or {}).get("method", "")
            _require(bool(service) or not method)
            names.append((service, method))
    _require(len(set(names)) == len(names))


def _require(condition: bool) -> None:
    if not condition:
        raise ValueError


_SERVICE_CONFIG = {
    "methodConfig": [
        {
            "name": [{"service": str, "method": str}],
            "waitForReady": bool,
            "timeout": _seconds,
            "maxRequestMessageBytes": _int64,
            "maxResponseMessageBytes": _int64,
            "retryPolicy": {
                "maxAttempts": _int64,
                "initialBackoff": _backoff,
                "maxBackoff": _backoff,
                "backoffMultiplier": _float64,
                "retryableStatusCodes": [_status_code],
            },
        }
    ],
    "retryThrottling": {"maxTokens": _float64, "tokenRatio": _float64},
    "healthCheckConfig": {"serviceName": str},
    "loadBalancingPolicy": str,
    "loadBalancingConfig": [dict],
}
